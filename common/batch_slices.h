#pragma once

#include <grpcpp/impl/serialization_traits.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include "peer.pb.h"

namespace weightsync {

// The serialized batch. Its large frames are moved into the slices, and not copied.
grpc::ByteBuffer Slices(pb::PieceBatch batch);

}  // namespace weightsync

// gRPC's hook for a message's encoding. The generated service includes it. Writing a batch to a stream
// empties it, so it must not be a constant.
template <>
class grpc::SerializationTraits<weightsync::pb::PieceBatch> {
 public:
  static Status Serialize(const weightsync::pb::PieceBatch& batch, ByteBuffer* buffer, bool* owned) {
    *buffer = weightsync::Slices(std::move(const_cast<weightsync::pb::PieceBatch&>(batch)));
    *owned = true;
    return Status::OK;
  }
  static Status Deserialize(ByteBuffer* buffer, weightsync::pb::PieceBatch* batch) {
    const bool parsed = [&] {
      ProtoBufferReader reader(buffer);
      return reader.status().ok() && batch->ParseFromZeroCopyStream(&reader);
    }();
    buffer->Clear();
    return parsed ? Status::OK : Status(StatusCode::INTERNAL, "a batch of pieces is malformed.");
  }
};
