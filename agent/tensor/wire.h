#pragma once

#include "agent/tensor/box.h"
#include "peer.pb.h"

namespace weightsync {

inline Dims ToDims(const google::protobuf::RepeatedField<int64_t>& field) {
  return {field.begin(), field.end()};
}

inline Box FromProto(const pb::Box& box) { return {ToDims(box.offset()), ToDims(box.extent())}; }

// Into any message with an offset and an extent.
template <typename Message>
void ToProto(const Box& box, Message& out) {
  out.mutable_offset()->Assign(box.offset.begin(), box.offset.end());
  out.mutable_extent()->Assign(box.extent.begin(), box.extent.end());
}

}  // namespace weightsync
