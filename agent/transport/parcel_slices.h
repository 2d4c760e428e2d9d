#pragma once

#include <grpcpp/support/byte_buffer.h>

#include "peer.pb.h"

namespace weightsync {

// The parcel in protobuf's wire format. Its large frames are not copied: the buffer takes them over.
grpc::ByteBuffer Slices(pb::Parcel parcel);

}  // namespace weightsync
