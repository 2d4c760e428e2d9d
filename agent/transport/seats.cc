#include "agent/transport/seats.h"

#include "agent/plan/piece.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync {
namespace {

// In units of patience. A route's ban doubles with each failure in a row.
constexpr int kRouteBan = 5;
constexpr int kMostDoublings = 5;
constexpr int kSeatBan = 4;
// Asking again costs next to nothing. It outlasts the pause between two feeds.
constexpr std::chrono::seconds kBanAfterRefusal(2);

void HoldPairing(NcclLink& link, const std::string& address, Remote& remote, const pb::PairRequest& request) {
  const absl::Status ended =
      remote.Pair(request, {Time::max(), link.broken()}, [&](const pb::Pairing& pairing) {
        if (!pairing.refusal().empty()) {
          link.Break(Unavailable("the agent at ", address, " refuses: ", Clipped(pairing.refusal(), 1000)));
        } else if (pairing.cargo_bytes() < kBlockBytes || pairing.cargo_bytes() > request.cargo_bytes()) {
          link.Break(Unavailable("the agent at ", address, " sent a malformed pairing."));
        } else {
          link.SetPairing(pairing);
        }
      });
  link.Break(ended.ok() ? absl::CancelledError("the agent at " + address + " closed its NCCL link.") : ended);
}

}  // namespace

Seat::~Seat() {
  const absl::Status left = absl::CancelledError("the sync has left " + gpu_->uuid() + ".");
  absl::MutexLock lock(&mutex_);
  BreakRoutes(left);
  for (const std::weak_ptr<NcclLink>& sender : senders_) {
    if (const std::shared_ptr<NcclLink> link = sender.lock()) link->Break(left);
  }
}

void Seat::BreakRoutes(const absl::Status& cause) {
  for (const auto& [address, route] : routes_) {
    if (route.link != nullptr) route.link->Break(cause);
  }
}

absl::StatusOr<std::shared_ptr<NcclLink>> Seat::OpenSender() {
  absl::StatusOr<std::shared_ptr<NcclLink>> link = NcclLink::Open(gpu_, NcclLink::End::kSender);
  absl::MutexLock lock(&mutex_);
  std::erase_if(senders_, [](const auto& sender) { return sender.expired(); });
  if (link.ok()) senders_.push_back(*link);
  return link;
}

absl::StatusOr<std::shared_ptr<NcclLink>> Seat::LinkFrom(const std::string& address,
                                                         const std::shared_ptr<Remote>& remote,
                                                         const std::string& sync) {
  absl::MutexLock lock(&mutex_);
  Route& route = routes_[address];
  if (route.link != nullptr && route.link->broken().status().ok()) return route.link;
  absl::StatusOr<std::shared_ptr<NcclLink>> link = NcclLink::Open(gpu_, NcclLink::End::kReceiver);
  if (!link.ok()) {
    route.ban = {link.status(), Clock::now() + kBanAfterRefusal};
    return link;
  }
  pb::PairRequest request;
  request.set_sync(sync);
  request.set_uuid(gpu_->uuid());
  request.set_host(NcclHost());
  request.set_cargo_bytes(gpu_->unit_bytes());
  route.link = *link;
  route.pairing = std::jthread([=, held = *link] { HoldPairing(*held, address, *remote, request); });
  return link;
}

absl::Status Seat::Shunned(const std::string& address) const {
  absl::MutexLock lock(&mutex_);
  if (const auto found = routes_.find(address); found != routes_.end())
    RETURN_IF_ERROR(found->second.ban.Now());
  return ban_.Now();
}

void Seat::Blame(const std::string& address, NcclLink& link, Duration patience) {
  const absl::Status cause = link.broken().status();
  const Time now = Clock::now();
  const bool hung = link.wasted() >= patience / 2;
  absl::MutexLock lock(&mutex_);
  Route& route = routes_.at(address);
  if (route.link.get() != &link || !route.ban.Now().ok() || !ban_.Now().ok()) return;
  if (!hung && !link.pairing()) {
    route.ban = {cause, now + kBanAfterRefusal};
    return;
  }
  route.ban = {cause, now + patience * (kRouteBan << std::min(route.strikes++, kMostDoublings))};
  if (!hung) return;
  // The fault may be this GPU's own, and an update has no time to learn that from each of its sources.
  ban_ = {cause, now + kSeatBan * patience};
  BreakRoutes(cause);
}

void Seat::Forgive(const std::string& address) {
  absl::MutexLock lock(&mutex_);
  Route& route = routes_.at(address);
  route.strikes = 0;
  route.ban = {};
}

std::shared_ptr<Seat> Seats::Take(const std::shared_ptr<Gpu>& gpu) {
  absl::MutexLock lock(&mutex_);
  std::erase_if(seats_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Seat> seat = seats_[gpu.get()].lock();
  if (seat == nullptr) seats_[gpu.get()] = seat = std::make_shared<Seat>(gpu);
  return seat;
}

std::vector<std::shared_ptr<Seat>> Seats::All() const {
  std::vector<std::shared_ptr<Seat>> all;
  absl::MutexLock lock(&mutex_);
  for (const auto& [gpu, held] : seats_) {
    if (std::shared_ptr<Seat> seat = held.lock()) all.push_back(std::move(seat));
  }
  return all;
}

}  // namespace weightsync
