#include "agent/window/weigh.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>

#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"
#include "window.pb.h"

namespace weightsync {
namespace {

using MessageType = google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::internal::WireFormatLite;

// A smaller message can pass no limit, and most are.
constexpr size_t kLeastWeighed = kMaxShards;
// A shard is a field, and has eight. Three of those have a number for each axis.
constexpr int64_t kMaxValues = int64_t{kMaxShards} * (12 + 3 * kMaxAxes);

class Scale {
 public:
  // False if the bytes are malformed, or a limit has been passed by so much that it is no use going on.
  bool Walk(std::string_view bytes, const MessageType& type) {
    google::protobuf::io::CodedInputStream in(reinterpret_cast<const uint8_t*>(bytes.data()),
                                              static_cast<int>(bytes.size()));
    while (const uint32_t tag = in.ReadTag()) {
      const FieldDescriptor* field = type.FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
      const WireFormatLite::WireType wire = WireFormatLite::GetTagWireType(tag);
      if (wire == WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
        int size = 0;
        if (!in.ReadVarintSizeAsInt(&size) || !in.Skip(size)) return false;
        if (!WalkField(bytes.substr(in.CurrentPosition() - size, size), field)) return false;
      } else {
        if (wire == WireFormatLite::WIRETYPE_START_GROUP || !WireFormatLite::SkipField(&in, tag))
          return false;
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
  static WireFormatLite::WireType WireTypeOf(const FieldDescriptor& field) {
    return WireFormatLite::WireTypeForFieldType(static_cast<WireFormatLite::FieldType>(field.type()));
  }

  bool WalkField(std::string_view bytes, const FieldDescriptor* field) {
    const MessageType* type = field == nullptr ? nullptr : field->message_type();
    // The rest are only counted, for the error.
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

absl::Status Weigh(std::string_view message) {
  if (message.size() <= kLeastWeighed) return absl::OkStatus();
  Scale scale;
  const bool walked = scale.Walk(message, *pb::ToAgent::descriptor());
  RETURN_IF_ERROR(scale.Verdict(walked ? std::ssize(message) : 0));
  return walked ? absl::OkStatus() : MalformedMessage();
}

absl::Status MalformedMessage() { return Unavailable("a message from the client is malformed."); }

}  // namespace weightsync
