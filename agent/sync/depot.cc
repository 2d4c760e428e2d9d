#include "agent/sync/depot.h"

#include "agent/sync/coordinator/retention.h"
#include "common/status.h"

namespace weightsync {

std::unique_ptr<Depot::Order> Depot::Place(Ways& ways, std::vector<Batch> batches, Time deadline,
                                           const Berth* berth) {
  absl::MutexLock lock(&mutex_);
  // A replica that is still on an older version must not cost this node a second copy.
  std::erase_if(lots_, [&](const auto& lot) { return lot.first.first < ways.version(); });
  std::shared_ptr<Lot>& lot = lots_[{ways.version(), ways.lane()}];
  if (lot == nullptr) lot = std::make_shared<Lot>(account_);
  lot->heard = Clock::now();
  for (Batch& batch : batches) {
    std::erase_if(batch.wants, [&](const Peer::Want& want) {
      return lot->frames.Replay(want.piece->id, want.held, want.target.value_or(0)) ||
             !lot->pending.insert(want.piece->id).second;
    });
  }
  std::erase_if(batches, [](const Batch& batch) { return batch.wants.empty(); });
  if (batches.empty()) return nullptr;
  auto order = std::make_unique<Order>();
  order->thread_ =
      std::jthread([this, lot, &ways, batches = std::move(batches), wait = Wait{deadline, order->stop_},
                    berth]() mutable { Run(*lot, ways, batches, wait, berth); });
  return order;
}

void Depot::Run(Lot& lot, Ways& ways, std::vector<Batch>& batches, const Wait& wait, const Berth* berth) {
  absl::flat_hash_set<uint64_t> open;
  for (const Batch& batch : batches) {
    for (const Peer::Want& want : batch.wants) open.insert(want.piece->id);
  }
  Pace pace(open.size(), wait.deadline);
  const auto note_word = [&] {
    absl::MutexLock lock(&mutex_);
    lot.heard = Clock::now();
    return absl::OkStatus();
  };
  for (Batch& batch : batches) {
    const auto keep = [&](size_t want, const absl::StatusOr<std::vector<Frame>>& route) {
      // The log has room for one frame of a piece under each number.
      for (size_t i = 0; route.ok() && i < route->size(); ++i) {
        const Frame& frame = (*route)[i];
        absl::Status added =
            lot.frames.Add(kMaxHeldVersions + 1 + i - route->size(), frame.header, frame.bytes);
        if (added.ok()) continue;
        ways.mishaps().unshared = std::string(added.message());
        return added;
      }
      const uint64_t piece = batch.wants[want].piece->id;
      open.erase(piece);
      absl::MutexLock lock(&mutex_);
      lot.pending.erase(piece);
      return absl::OkStatus();
    };
    // The round fetches the rest itself, and reports why it cannot.
    if (!ways.Fetch(*batch.source, batch.wants, &pace, wait, keep, {.berth = berth, .on_parcel = note_word})
             .ok())
      break;
  }
  absl::MutexLock lock(&mutex_);
  for (uint64_t piece : open) lot.pending.erase(piece);
  Trim();
}

Depot::Found Depot::Find(uint64_t version, std::optional<uint64_t> lane, uint64_t piece,
                         std::optional<uint64_t> held, uint64_t target, Time until) const {
  absl::ReaderMutexLock lock(&mutex_);
  if (!lane) {
    for (const auto& [key, lot] : lots_) {
      if (auto route = lot->frames.Replay(piece, held, target)) return {std::move(route)};
    }
    return {};
  }
  const auto state = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    const auto lot = lots_.find({version, *lane});
    // A lot that has made way for a newer version will not come back.
    if (lot == lots_.end())
      return !lots_.empty() && lots_.rbegin()->first.first > version ? Found::kSettled : Found::kUnordered;
    return lot->second->pending.contains(piece) ? Found::kPending : Found::kSettled;
  };
  AwaitUntil(mutex_, until, [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return state() == Found::kSettled; });
  const auto lot = lots_.find({version, *lane});
  if (lot == lots_.end()) return {std::nullopt, state()};
  return {lot->second->frames.Replay(piece, held, target), state(), lot->second->heard};
}

void Depot::Retain(const pb::Retain& retain) {
  absl::MutexLock lock(&mutex_);
  retain_ = retain;
  std::erase_if(lots_, [&](const auto& lot) { return !IsInDemand(retain, lot.first.first); });
}

void Depot::Trim() {
  // A round hears of its version just before its node does.
  std::erase_if(lots_, [&](const auto& lot) ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return lot.first.first <= retain_.committed() && !IsInDemand(retain_, lot.first.first);
  });
}

}  // namespace weightsync
