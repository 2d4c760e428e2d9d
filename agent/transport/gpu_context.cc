#include "agent/transport/gpu_context.h"

#include "agent/plan/piece.h"
#include "common/text.h"
#include "common/thread.h"

namespace weightsync::transport {
namespace {

// In multiples of NcclPatience.
constexpr int kFirstPause = 5;
constexpr int kLongestPause = 160;
constexpr int kPauseAfterHang = 4;
// Asking again after a refusal is cheap. This only has to outlast the gap between two fetches.
constexpr std::chrono::seconds kPauseAfterRefusal(2);

// Keeps the call that pairs the two ends open, for as long as the link lasts.
void HoldPairing(NcclLink& link, const std::string& address, Remote& remote, const pb::PairRequest& request) {
  const absl::Status ended =
      remote.Pair(request, {Time::max(), link.broken()}, [&](const pb::Pairing& pairing) {
        if (pairing.has_refusal()) {
          const bool by_choice = pairing.refusal().code() == pb::Reason::NOTE;
          link.Break({by_choice ? UntrustedFabric().code() : absl::StatusCode::kUnavailable,
                      absl::StrCat("the agent at ", address,
                                   " refuses: ", Clipped(pairing.refusal().detail(), 1000))});
        } else if (pairing.buffer_bytes() < kBlockBytes || pairing.buffer_bytes() > request.buffer_bytes()) {
          link.Break(Unavailable("the agent at ", address, " sent a malformed pairing."));
        } else {
          link.SetPairing(pairing);
        }
      });
  link.Break(ended.ok() ? absl::CancelledError("the agent at " + address + " closed its NCCL link.") : ended);
}

}  // namespace

GpuContext::~GpuContext() {
  const absl::Status left = absl::CancelledError("the sync has left " + gpu_->uuid() + ".");
  absl::MutexLock lock(&mutex_);
  BreakReceivers(left);
  for (const std::weak_ptr<NcclLink>& sender : senders_) {
    if (const std::shared_ptr<NcclLink> link = sender.lock()) link->Break(left);
  }
}

void GpuContext::BreakReceivers(const absl::Status& cause) {
  for (const auto& [address, peer] : peers_) {
    if (peer.link != nullptr) peer.link->Break(cause);
  }
}

absl::StatusOr<std::shared_ptr<NcclLink>> GpuContext::OpenSender() {
  absl::StatusOr<std::shared_ptr<NcclLink>> link = NcclLink::Open(gpu_, NcclLink::End::kSender);
  absl::MutexLock lock(&mutex_);
  std::erase_if(senders_, [](const auto& sender) { return sender.expired(); });
  if (link.ok()) senders_.push_back(*link);
  return link;
}

absl::StatusOr<std::shared_ptr<NcclLink>> GpuContext::LinkFrom(const std::string& address,
                                                               const std::shared_ptr<Remote>& remote,
                                                               const std::string& sync) {
  absl::MutexLock lock(&mutex_);
  Peer& peer = peers_[address];
  if (peer.link != nullptr && peer.link->broken().status().ok()) return peer.link;
  absl::StatusOr<std::shared_ptr<NcclLink>> link = NcclLink::Open(gpu_, NcclLink::End::kReceiver);
  if (!link.ok()) {
    peer.after_refusal.Start(link.status(), kPauseAfterRefusal, kPauseAfterRefusal);
    return link;
  }
  pb::PairRequest request;
  request.set_sync(sync);
  request.set_uuid(gpu_->uuid());
  request.set_host(NcclHost());
  request.set_buffer_bytes(gpu_->unit_bytes());
  peer.link = *link;
  auto pairing =
      StartThread("an NCCL link", [=, held = *link] { HoldPairing(*held, address, *remote, request); });
  if (!pairing.ok()) {
    peer.link->Break(pairing.status());
    return pairing.status();
  }
  peer.pairing = *std::move(pairing);
  return link;
}

absl::Status GpuContext::Paused(const Peer& peer) const {
  RETURN_IF_ERROR(peer.after_failure.status());
  RETURN_IF_ERROR(peer.after_refusal.status());
  return after_hang_.status();
}

absl::Status GpuContext::Paused(const std::string& address) const {
  absl::MutexLock lock(&mutex_);
  const auto found = peers_.find(address);
  return found != peers_.end() ? Paused(found->second) : after_hang_.status();
}

void GpuContext::NoteFailure(const std::string& address, NcclLink& link, Duration patience) {
  const absl::Status cause = link.broken().status();
  const bool hung = link.longest_failed_wait() >= patience / 2;
  absl::MutexLock lock(&mutex_);
  Peer& peer = peers_.at(address);
  if (peer.link.get() != &link || !Paused(peer).ok()) return;
  if (!hung && !link.pairing())
    return peer.after_refusal.Start(cause, kPauseAfterRefusal, kPauseAfterRefusal);
  peer.after_failure.Start(cause, kFirstPause * patience, kLongestPause * patience);
  if (!hung) return;
  // The fault may be this GPU's own, and an update has no time to learn that from each of its sources.
  after_hang_.Start(cause, kPauseAfterHang * patience, kPauseAfterHang * patience);
  BreakReceivers(cause);
}

void GpuContext::NoteSuccess(const std::string& address) {
  absl::MutexLock lock(&mutex_);
  Peer& peer = peers_.at(address);
  peer.after_failure = peer.after_refusal = {};
}

std::shared_ptr<GpuContext> GpuContexts::Take(const std::shared_ptr<Gpu>& gpu) {
  absl::MutexLock lock(&mutex_);
  std::erase_if(gpus_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<GpuContext> context = gpus_[gpu.get()].lock();
  if (context == nullptr) gpus_[gpu.get()] = context = std::make_shared<GpuContext>(gpu);
  return context;
}

std::vector<std::shared_ptr<GpuContext>> GpuContexts::All() const {
  std::vector<std::shared_ptr<GpuContext>> all;
  absl::MutexLock lock(&mutex_);
  for (const auto& [gpu, held] : gpus_) {
    if (std::shared_ptr<GpuContext> context = held.lock()) all.push_back(std::move(context));
  }
  return all;
}

}  // namespace weightsync::transport
