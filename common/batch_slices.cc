#include "common/batch_slices.h"

#include <google/protobuf/io/coded_stream.h>

namespace weightsync {
namespace {

// Smaller frames cost less to copy than to keep track of.
constexpr size_t kLeastOwnSlice = 32 << 10;

// What comes before the `size` bytes of a field that is a message or a string.
void AppendPrefix(int field, size_t size, std::string& out) {
  using google::protobuf::io::CodedOutputStream;
  uint8_t bytes[16];
  uint8_t* const end = CodedOutputStream::WriteVarint64ToArray(
      size, CodedOutputStream::WriteTagToArray(field << 3 | 2, bytes));
  out.append(bytes, end);
}

grpc::Slice Owning(std::string&& bytes) {
  auto* const owned = new std::string(std::move(bytes));
  return {owned->data(), owned->size(), [](void* each) { delete static_cast<std::string*>(each); }, owned};
}

}  // namespace

// A message's fields may come in any order, so those that hold the frames are written by hand, and go first.
grpc::ByteBuffer Slices(pb::PieceBatch batch) {
  std::vector<grpc::Slice> slices;
  std::string small;
  if (const size_t bytes = batch.ByteSizeLong(); bytes < kLeastOwnSlice * batch.deliveries_size())
    small.reserve(bytes);
  for (pb::Delivery& delivery : *batch.mutable_deliveries()) {
    AppendPrefix(pb::PieceBatch::kDeliveriesFieldNumber, delivery.ByteSizeLong(), small);
    for (std::string& frame : *delivery.mutable_frames()) {
      AppendPrefix(pb::Delivery::kFramesFieldNumber, frame.size(), small);
      if (frame.size() < kLeastOwnSlice) {
        small += frame;
        continue;
      }
      slices.push_back(Owning(std::exchange(small, {})));
      slices.push_back(Owning(std::move(frame)));
    }
    delivery.clear_frames();
    delivery.AppendToString(&small);
  }
  batch.clear_deliveries();
  batch.AppendToString(&small);
  slices.push_back(Owning(std::move(small)));
  return {slices.data(), slices.size()};
}

}  // namespace weightsync
