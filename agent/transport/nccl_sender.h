#pragma once

#include <functional>
#include <map>
#include <memory>

#include "agent/transport/gpu_context.h"

namespace weightsync::transport {

// The rollout node at the other end of a Pair or a Carry. A method returns false once it has gone.
struct Caller {
  std::function<bool()> there;
  std::function<bool(const pb::Pairing&)> answer;
  std::function<bool(const pb::Announcement&)> announce;
  std::function<bool()> await_receive;
};

// A trainer's node's end of one sync's NCCL links. Thread-safe.
class NcclSender {
 public:
  // See ChooserContext::allows_nccl.
  NcclSender(GpuContexts& gpus, std::function<bool()> allowed) : gpus_(gpus), allowed_(std::move(allowed)) {}

  // Returns when the link ends, with an error if that was NCCL's fault.
  absl::Status Pair(const pb::PairRequest& request, const Caller& caller, Duration patience,
                    const Wait& wait);
  // Does what `ask` asks of `node`. `meter` is given each batch that is sent.
  absl::Status Carry(pb::Ask ask, const Caller& caller, Peer& node,
                     const std::function<void(const pb::PieceBatch&)>& meter, Duration patience,
                     const Wait& wait);

 private:
  // On the GPU that has the fewest, so that all the node's network cards are used.
  absl::StatusOr<std::shared_ptr<NcclLink>> Open(const pb::PairRequest& request);
  std::shared_ptr<NcclLink> Find(uint64_t number);

  GpuContexts& gpus_;
  const std::function<bool()> allowed_;
  absl::Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<NcclLink>> links_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::transport
