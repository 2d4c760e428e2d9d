#include <google/protobuf/io/coded_stream.h>

#include <algorithm>

#include "agent/window/channel.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"
#include "window.pb.h"

namespace weightsync::window {
namespace {

using MessageType = google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;

// The low three bits of a tag in protobuf's encoding. The rest is the field's number.
enum WireType { kVarint = 0, kFixed64 = 1, kLengthDelimited = 2, kFixed32 = 5 };

// Most messages are this small, and so cannot exceed any limit.
constexpr size_t kLargestUnchecked = kMaxShards;
// Each shard counts as one value, and has eight fields. Three of those hold a number for each axis.
constexpr int64_t kMaxValues = int64_t{kMaxShards} * (12 + 3 * kMaxAxes);

class FieldCounter {
 public:
  // False if the bytes are malformed, or a limit has been passed by so much that it is no use going on.
  bool Walk(std::string_view bytes, const MessageType& type) {
    google::protobuf::io::CodedInputStream in(reinterpret_cast<const uint8_t*>(bytes.data()),
                                              static_cast<int>(bytes.size()));
    while (const uint32_t tag = in.ReadTag()) {
      const FieldDescriptor* field = type.FindFieldByNumber(static_cast<int>(tag >> 3));
      const uint32_t wire = tag & 7;
      if (wire == kLengthDelimited) {
        int size = 0;
        if (!in.ReadVarintSizeAsInt(&size) || !in.Skip(size)) return false;
        if (!WalkField(bytes.substr(in.CurrentPosition() - size, size), field)) return false;
      } else {
        uint64_t ignored = 0;
        const bool skipped = wire == kVarint    ? in.ReadVarint64(&ignored)
                             : wire == kFixed64 ? in.Skip(8)
                                                : wire == kFixed32 && in.Skip(4);
        if (!skipped || tag >> 3 == 0) return false;
        ++values_;
        if (field == nullptr || wire != WireTypeOf(*field)) ++extras_;
      }
      if (values_ > kMaxValues || extras_ > kMaxShards) return false;
    }
    return true;
  }

  absl::Status Verdict(int64_t bytes) const {
    if (shards_ > kMaxShards)
      return LayoutError("a rank has ", shards_, " shards; the limit is ", kMaxShards, ".");
    if (values_ > kMaxValues)
      return Unavailable("a message from the client has more than ", kMaxValues,
                         " values, which is the limit.");
    if (extras_ > kMaxShards) {
      return Unavailable("a message from the client has more than ", kMaxShards,
                         " listed names or unknown fields, which is the limit.");
    }
    if (bytes - layout_bytes_ > kMaxTextBytes) {
      return Unavailable("a message from the client has ", bytes - layout_bytes_,
                         " bytes beside its layout; the limit is ", HumanBytes(kMaxTextBytes), ".");
    }
    return absl::OkStatus();
  }

 private:
  static WireType WireTypeOf(const FieldDescriptor& field) {
    switch (field.type()) {
      case FieldDescriptor::TYPE_DOUBLE:
      case FieldDescriptor::TYPE_FIXED64:
      case FieldDescriptor::TYPE_SFIXED64:
        return kFixed64;
      case FieldDescriptor::TYPE_FLOAT:
      case FieldDescriptor::TYPE_FIXED32:
      case FieldDescriptor::TYPE_SFIXED32:
        return kFixed32;
      default:
        return FieldDescriptor::IsTypePackable(field.type()) ? kVarint : kLengthDelimited;
    }
  }

  bool WalkField(std::string_view bytes, const FieldDescriptor* field) {
    const MessageType* type = field == nullptr ? nullptr : field->message_type();
    // Shards past the limit are only counted, for the error.
    if (type == shard_ && ++shards_ > kMaxShards) return true;
    if (type == layout_) layout_bytes_ += std::ssize(bytes);
    ++values_;
    if (type != nullptr) return Walk(bytes, *type);
    if (field != nullptr && field->is_packable()) {
      values_ += std::ranges::count_if(bytes, [](char byte) { return (byte & 0x80) == 0; });
    } else if (field == nullptr || field->is_repeated() ||
               field->cpp_type() != FieldDescriptor::CPPTYPE_STRING) {
      ++extras_;
    }
    return true;
  }

  const MessageType* const shard_ = pb::Shard::descriptor();
  const MessageType* const layout_ = pb::Layout::descriptor();
  int64_t shards_ = 0;
  int64_t values_ = 0;
  int64_t extras_ = 0;  // Values that each take an allocation.
  int64_t layout_bytes_ = 0;
};

}  // namespace

absl::Status CheckMessageLimits(std::string_view message) {
  if (message.size() <= kLargestUnchecked) return absl::OkStatus();
  FieldCounter counter;
  const bool walked = counter.Walk(message, *pb::ToAgent::descriptor());
  RETURN_IF_ERROR(counter.Verdict(walked ? std::ssize(message) : 0));
  return walked ? absl::OkStatus() : MalformedMessage();
}

absl::Status MalformedMessage() { return Unavailable("a message from the client is malformed."); }

}  // namespace weightsync::window
