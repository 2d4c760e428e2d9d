#pragma once

#include <functional>
#include <span>

#include "agent/sync/fetch.h"
#include "agent/sync/origin.h"

namespace weightsync {

// Is given each want's number in turn, once its target is known. The loan is null if the engine holds that.
using LiveHandler = std::function<absl::Status(size_t want, uint64_t target, const Loan* loan)>;

// Has this node's trainer ranks read pieces into buffers that an engine rank maps too, so that the agent
// copies nothing. `handler` adds the engine's writes to `pass`. It is not called for a want that cannot be
// had in this way, as when the trainer is not inside a call or there is no memory for the buffers.
absl::Status CopyLive(Origin& origin, const Account& account, uint64_t version,
                      std::span<const Peer::Want> wants, int64_t slot_bytes, Pass& pass, const Wait& wait,
                      const LiveHandler& handler);

}  // namespace weightsync
