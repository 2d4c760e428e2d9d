#pragma once

#include "agent/transport/nccl_link.h"
#include "agent/transport/transport.h"

namespace weightsync {

// Receives what `ask` asks for over a link that has joined, and checks it before `handler` has it. If NCCL is
// to blame for an error, the link is broken.
absl::Status ReceiveOver(NcclLink& link, Remote& remote, pb::Ask ask, Duration patience, const Wait& wait,
                         const ParcelHandler& handler);

}  // namespace weightsync
