#pragma once

#include <memory>
#include <span>
#include <string>

#include "agent/device/device.h"

namespace weightsync::device {

// One rank of a non-blocking NCCL communicator. One thread makes it, uses it and destroys it. After any error
// it can only be destroyed, which aborts it and may take long.
class Communicator {
 public:
  struct Transfer {
    enum { kSend, kReceive } direction;
    int peer;
    std::byte* data;  // On the communicator's device.
    int64_t bytes;
  };

  virtual ~Communicator() = default;

  // Whether it has joined, and has put all that was posted on its stream.
  virtual absl::StatusOr<bool> Ready() = 0;
  // Posts the transfers as one NCCL group. Requires Ready.
  virtual absl::Status Post(std::span<const Transfer> transfers) = 0;
};

// The first of these calls loads NCCL: WEIGHTSYNC_NCCL_LIBRARY, else libnccl.so.2.

absl::StatusOr<std::string> NcclVersion();
// An id serves one attempt to make one communicator. This process must stay reachable until all have joined.
absl::StatusOr<std::string> NewNcclId(Stream& stream);
// Begins to join. `id` may come from a peer. `stream` outlives the result.
absl::StatusOr<std::unique_ptr<Communicator>> JoinNccl(Stream& stream, const std::string& id, int rank,
                                                       int ranks);

}  // namespace weightsync::device
