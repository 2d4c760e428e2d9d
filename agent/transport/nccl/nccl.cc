#include "agent/transport/nccl/nccl.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "agent/gpu/generation.h"
#include "agent/gpu/nccl_network.h"
#include "agent/transport/nccl/nccl_link.h"
#include "common/backoff.h"
#include "common/text.h"

namespace weightsync::transport {
namespace nccl {
namespace {

constexpr int kWindow = 4;
// In multiples of a link's patience.
constexpr int kPauseAfterHang = 4;
constexpr const char* kNoGpu = "no rank of this sync on this node is on a GPU that the agent can use.";

absl::StatusOr<GpuLease> LeaseOf(const GpuContext& context) {
  ASSIGN_OR_RETURN(std::shared_ptr<const Gpu::LinkSlot> slot, context.gpu()->TakeLinkSlot());
  return GpuLease{context.gpu(), context.left(), std::move(slot)};
}

absl::Status CheckPair(const Gpu& own, const pb::NcclHello& other) {
  if (own.uuid() == other.uuid() && HostId() == other.host())
    return Unavailable("both ends would be on ", own.uuid(), ", which NCCL does not allow.");
  const std::string& network = own.support().nccl_network;
  if (network.empty() || other.network().empty() || network == other.network()) return absl::OkStatus();
  return Unavailable("NCCL uses ", gpu::NetworkInWords(network), " at the sender and ",
                     gpu::NetworkInWords(Clipped(other.network(), 100)),
                     " at the receiver, and cannot join the two.");
}

// Best is a GPU on which no engine is generating, then the one on the receiver's rail, and then the one with
// the fewest links, so that all the node's network cards are used.
absl::StatusOr<GpuLease> ChooseSender(const GpuContexts& contexts, const pb::NcclHello& hello) {
  const std::vector<std::shared_ptr<GpuContext>> all = contexts.All();
  ABSL_CONST_INIT static absl::Mutex choosing(absl::kConstInit);
  absl::MutexLock lock(&choosing);  // So that each new link sees the last one in its GPU's count.
  std::multimap<std::tuple<bool, bool, int>, const GpuContext*> ranked;
  for (const std::shared_ptr<GpuContext>& context : all) {
    const Gpu& gpu = *context->gpu();
    const bool generating = !gpu::CheckNotGenerating(gpu.uuid()).ok();
    ranked.emplace(std::tuple(generating, gpu.device().info().rail != hello.rail(), gpu.links()),
                   context.get());
  }
  absl::StatusOr<GpuLease> lease = Unavailable("no rank of this sync there is on a GPU.");
  for (const auto& [rank, context] : ranked) {
    const absl::Status pairs = CheckPair(*context->gpu(), hello);
    lease = pairs.ok() ? LeaseOf(*context) : pairs;
    if (lease.ok()) break;
  }
  return lease;
}

// The GPUs on which a link has hung lately. The fault may be the GPU's own, and an update has no time to
// learn that from each of its sources. Thread-safe.
class Hangs {
 public:
  void Note(const std::string& uuid, const absl::Status& cause, Duration pause) {
    absl::MutexLock lock(&mutex_);
    auto& [last, backoff] = by_gpu_[uuid];
    last = Unavailable(cause.message());
    backoff.Fail(pause, pause);
  }

  absl::Status Check(const std::string& uuid) const {
    absl::MutexLock lock(&mutex_);
    const auto found = by_gpu_.find(uuid);
    return found != by_gpu_.end() && found->second.second.waiting() ? found->second.first : absl::OkStatus();
  }

 private:
  mutable absl::Mutex mutex_;
  std::map<std::string, std::pair<absl::Status, Backoff>> by_gpu_ ABSL_GUARDED_BY(mutex_);
};

class NcclBackend final : public Backend {
 public:
  explicit NcclBackend(SyncContext& sync) : sync_(sync) {}

  Capabilities capabilities() const override {
    return {.transport = pb::NCCL, .on_gpu = true, .window = kWindow};
  }

  absl::Status Usable(const Gpu* bound_for) const override {
    if (bound_for == nullptr) return absl::NotFoundError(kNoGpu);
    RETURN_IF_ERROR(bound_for->support().nccl);
    RETURN_IF_ERROR(bound_for->device().status());
    // A spec that names NCCL has nothing to gain by a pause.
    if (sync_.named() != pb::NCCL) RETURN_IF_ERROR(hangs_->Check(bound_for->uuid()));
    return gpu::CheckNotGenerating(bound_for->uuid());
  }

  absl::StatusOr<std::shared_ptr<Link>> Connect(const LinkOptions& options,
                                                std::shared_ptr<LinkOwner> owner) override {
    if (options.end == Link::End::kSender) {
      const auto choose =
          [weak = std::weak_ptr(options.sync)](const pb::NcclHello& hello) -> absl::StatusOr<GpuLease> {
        const std::shared_ptr<SyncContext> sync = weak.lock();
        if (sync == nullptr) return absl::CancelledError("the sync has ended there.");
        return ChooseSender(sync->gpus, hello);
      };
      return std::make_shared<NcclLink>(std::move(owner), options.patience, choose);
    }
    for (const std::shared_ptr<GpuContext>& context : sync_.gpus.All()) {
      if (context->gpu() != options.gpu) continue;
      ASSIGN_OR_RETURN(GpuLease lease, LeaseOf(*context));
      const auto on_hang = [hangs = hangs_, uuid = options.gpu->uuid(),
                            pause = kPauseAfterHang * options.patience](const absl::Status& cause) {
        hangs->Note(uuid, cause, pause);
      };
      return std::make_shared<NcclLink>(std::move(owner), std::move(lease), on_hang);
    }
    return Unavailable(kNoGpu);
  }

 private:
  SyncContext& sync_;
  const std::shared_ptr<Hangs> hangs_ = std::make_shared<Hangs>();
};

}  // namespace
}  // namespace nccl

std::unique_ptr<Backend> CreateNcclBackend(SyncContext& sync) {
  return std::make_unique<nccl::NcclBackend>(sync);
}

}  // namespace weightsync::transport
