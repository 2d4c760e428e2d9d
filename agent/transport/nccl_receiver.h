#pragma once

#include "agent/transport/nccl_link.h"
#include "agent/transport/transport.h"

namespace weightsync::transport {

// Receives what `query` asks for over a link that has joined, and checks it before `handler` has it. If NCCL
// is to blame for an error, the link is broken.
absl::Status ReceiveOver(NcclLink& link, Remote& remote, const pb::PieceQuery& query, Duration patience,
                         const Wait& wait, const BatchHandler& handler);

}  // namespace weightsync::transport
