#include "agent/distribute/piece_cache.h"

#include <cstring>

#include "agent/distribute/fetcher.h"
#include "common/thread.h"

namespace weightsync::distribute {

constexpr char kRelayOwner[] = "pieces to relay";
constexpr int64_t kEntryBytes = 384;
constexpr int64_t kLeastRoom = kBlockBytes + kBlockBytes / 8;
// Memory comes free as ranks and peers finish with frames, and nothing announces that.
constexpr std::chrono::milliseconds kLookAgain(2);
constexpr std::chrono::seconds kWaitForEnd(1);

int64_t RelayWindowBytes(int64_t limit) { return std::clamp<int64_t>(limit / 16, 3 * kBlockBytes, 32 << 20); }

PieceCache::PieceCache(const Account& account, const Peers& peers)
    : account_(account.For(Need::kRelay)),
      peers_(peers),
      prefetched_(account, "staged updates"),
      carver_(account_, Tag::kStaging, kRelayOwner),
      index_(account_, kRelayOwner),
      offer_(account.ledger.Offer(account.sync, *this)) {}

void PieceCache::SetReader(uint64_t member, std::optional<Reader> reader) {
  absl::MutexLock lock(&mutex_);
  readers_.erase(member);
  if (reader) readers_.emplace(member, *reader);
}

int PieceCache::LocalReaders(const Search& search) const {
  int ranks = 0;
  bool host_copy = false;
  absl::ReaderMutexLock lock(&mutex_);
  for (const auto& [member, reader] : readers_) {
    if (reader.lane != search.lane || reader.held >= search.version.number ||
        (reader.held == 0) != search.fresh)
      continue;
    host_copy |= reader.via_host_copy;
    ranks += reader.via_host_copy ? 0 : 1;
  }
  return ranks + (host_copy ? 1 : 0);
}

absl::Status PieceCache::Get(Search& search, PieceSource::Requests requests, PieceSource::Handler handler,
                             PieceSource* upstream) {
  const bool for_peer = search.reader == Search::Reader::kPeer;
  const int local = std::max(LocalReaders(search), for_peer ? 0 : 1);
  const int readers =
      upstream == nullptr ? 1 : local + (for_peer || peers_.ChainOf(search.lane).has_downstream() ? 1 : 0);
  const auto lease = std::make_shared<Lease>();
  std::vector<PieceRequest> claimed = Register(search, requests, readers, lease);

  Interrupt stop;
  FetchStats stats;
  // As for a peer, it asks no holder: one further down the chain may be waiting for this very fetch.
  Search own{search.version, search.lane, Search::Reader::kPeer, search.fresh, {search.wait.deadline, stop},
             stats};
  own.gpu = search.gpu;
  own.via_host = true;
  own.paused = search.paused;
  bool fetched = claimed.empty();
  absl::StatusOr<std::jthread> fetch = std::jthread();
  if (!claimed.empty()) {
    fetch = StartThread("a relay", [&] {
      Fetch(own, claimed, *upstream);
      absl::MutexLock lock(&mutex_);
      fetched = true;
    });
  }
  if (!fetch.ok()) {
    absl::MutexLock lock(&mutex_);
    for (const PieceRequest& request : claimed) Settle(KeyOf(search, request), {}, /*searched=*/false);
  }
  absl::Status consumed = Consume(search, *lease, !claimed.empty(), handler);
  if (consumed.ok() && fetch.ok()) {
    // A query's end comes just after its last piece. Giving it up before then would cost its link.
    absl::MutexLock lock(&mutex_);
    AwaitUntil(mutex_, Clock::now() + kWaitForEnd, [&] { return fetched || lease->pending > 0; });
  }
  stop.Raise(absl::CancelledError());
  fetch = std::jthread();
  search.stats.Merge(stats);
  absl::MutexLock lock(&mutex_);
  lease->revoked = true;
  lease->ready.clear();
  leases_.remove(lease);
  return consumed;
}

std::vector<PieceRequest> PieceCache::Register(const Search& search, PieceSource::Requests requests,
                                               int readers, const std::shared_ptr<Lease>& lease) {
  std::vector<PieceRequest> claimed;
  absl::MutexLock lock(&mutex_);
  // A replica that is still on an older version must not cost this node a second copy.
  DropUnless([&](uint64_t version) { return version >= search.version.number; });
  if (search.version.number < newest_ && !entries_.empty()) readers = 1;
  if (readers < 2 && entries_.empty()) return claimed;
  // With no room at all, each reader fetches for itself.
  if (leases_.empty() && entries_.empty() && account_.Headroom() < kLeastRoom) {
    search.stats.unshared.Update(account_.Acquire(Tag::kStaging, kRelayOwner, kLeastRoom).status());
    return claimed;
  }
  leases_.push_back(lease);
  heard_ = Clock::now();
  for (PieceRequest* request : requests) {
    if (!request->target || request->searched || request->list->source() == peers_.self()) continue;
    auto entry = entries_.find(KeyOf(search, *request));
    if (entry == entries_.end()) {
      if (readers < 2) continue;
      entry = entries_.emplace(KeyOf(search, *request), Entry{search.version.number, readers}).first;
      newest_ = search.version.number;
      claimed.push_back(*request);
    }
    --entry->second.unread;
    if (const std::optional<std::vector<Frame>>& route = entry->second.route) {
      lease->ready.emplace_back(request, *route);
      if (entry->second.unread <= 0) entries_.erase(entry);
    } else {
      ++lease->pending;
      entry->second.waiting.emplace_back(lease, request);
    }
  }
  return claimed;
}

void PieceCache::Fetch(Search search, std::vector<PieceRequest>& claimed, PieceSource& upstream) {
  search.idle = [this] {
    absl::MutexLock lock(&mutex_);
    heard_ = Clock::now();
    return absl::OkStatus();
  };
  ProgressDeadline progress(claimed.size(), search.wait.deadline);
  std::vector<bool> settled(claimed.size());
  absl::Status kept;
  const auto keep = [&](PieceRequest& request, Delivery&& delivery) {
    for (Frame& frame : delivery.frames) {
      mutex_.Lock();
      const absl::StatusOr<Bytes> room = AwaitRoom(frame.size(), search, progress.due());
      mutex_.Unlock();
      if (!room.ok()) return kept = room.status();
      std::memcpy(room->get(), frame.bytes.data(), frame.bytes.size());
      frame = {frame.header, {reinterpret_cast<const char*>(room->get()), frame.bytes.size()}, *room};
    }
    progress.Count();
    settled[&request - claimed.data()] = true;
    absl::MutexLock lock(&mutex_);
    Settle(KeyOf(search, request), delivery.frames, /*searched=*/false);
    return absl::OkStatus();
  };
  // The reader asks again for what does not come, and reports why it cannot be had.
  upstream.Get(search, PointersTo(claimed), keep).IgnoreError();
  if (absl::IsResourceExhausted(kept)) search.stats.unshared.Update(kept);
  const bool searched = kept.ok() && search.wait.interrupt.status().ok();
  absl::MutexLock lock(&mutex_);
  carver_.Retire();
  for (size_t i = 0; i < claimed.size(); ++i) {
    if (!settled[i]) Settle(KeyOf(search, claimed[i]), {}, searched);
  }
}

absl::StatusOr<Bytes> PieceCache::AwaitRoom(int64_t bytes, const Search& search, Time due) {
  const auto has_ready = [](const auto& lease) { return !lease->ready.empty(); };
  for (std::optional<std::pair<Time, Time>> limits; !carver_.HasRoom(bytes);) {
    carver_.Retire();
    RETURN_IF_ERROR(search.wait.interrupt.status());
    const Time now = heard_ = Clock::now();
    if (!limits)
      limits = {std::min(now + peers_.idle_timeout(), due), std::min(now + peers_.stall_timeout(), due)};
    // A reader that has not come is given up sooner than one that is slow, as that one may itself be waiting.
    const bool awaited = unawaited_ != search.version.number && wanted_(search.version.number);
    if ((!awaited || now >= limits->first) && !kept_.empty()) {
      unawaited_ = search.version.number;
      if (search.stats.unshared.ok())
        search.stats.unshared = account_.Acquire(Tag::kStaging, kRelayOwner, bytes).status();
      DropOldest();
    } else if (now < (std::ranges::any_of(leases_, has_ready) ? limits->second : limits->first)) {
      AwaitUntil(mutex_, now + kLookAgain, [] { return false; });
    } else if (!RevokeSlowest()) {
      break;
    }
  }
  return carver_.Allocate(bytes);
}

void PieceCache::Settle(const Key& key, const std::vector<Frame>& route, bool searched) {
  const auto found = entries_.find(key);
  Entry& entry = found->second;
  for (const auto& [lease, request] : std::exchange(entry.waiting, {})) {
    if (lease->revoked) continue;
    --lease->pending;
    request->searched = searched;
    if (!route.empty()) lease->ready.emplace_back(request, route);
  }
  if (route.empty() || entry.unread <= 0) return entries_.erase(found);
  entry.route = route;
  while (!kept_.empty() && !entries_.contains(kept_.front())) kept_.pop_front();
  kept_.push_back(key);
  while (!index_.Set(std::ssize(kept_) * kEntryBytes).ok() && DropOldest()) {
  }
}

absl::Status PieceCache::Consume(Search& search, Lease& lease, bool fetching, PieceSource::Handler handler) {
  // Its own fetch has the search's deadline. Another's may hang, and a peer must not wait long.
  const bool patient = fetching && search.reader != Search::Reader::kPeer;
  const Duration stall = peers_.stall_timeout();
  const ProgressDeadline start(1, search.wait.deadline);
  Time last_piece = Clock::now();
  while (true) {
    absl::ReleasableMutexLock lock(&mutex_);
    if (!lease.ready.empty()) {
      auto [request, route] = std::move(lease.ready.front());
      lease.ready.pop_front();
      lock.Release();
      RETURN_IF_ERROR(handler(*request, {std::move(route)}));
      last_piece = Clock::now();
      continue;
    }
    const Time now = Clock::now();
    const bool stuck = now > heard_ + stall || (now > start.due() && now > last_piece + stall / 3);
    if (lease.pending == 0 || lease.revoked || now >= search.wait.deadline || (stuck && !patient))
      return absl::OkStatus();
    lock.Release();
    RETURN_IF_ERROR(search.wait.interrupt.status());
    RETURN_IF_ERROR(search.idle());
    absl::MutexLock waiting(&mutex_);
    AwaitUntil(mutex_, Clock::now() + transport::kHeartbeat / 4,
               [&] { return !lease.ready.empty() || lease.pending == 0; });
  }
}

bool PieceCache::DropOldest() {
  for (; !kept_.empty(); kept_.pop_front()) {
    const auto found = entries_.find(kept_.front());
    if (found == entries_.end() || !found->second.route) continue;
    entries_.erase(found);
    return true;
  }
  return false;
}

bool PieceCache::RevokeSlowest() {
  const auto slowest =
      std::ranges::max_element(leases_, {}, [](const auto& lease) { return lease->ready.size(); });
  if (slowest == leases_.end() || (*slowest)->ready.empty()) return false;
  (*slowest)->ready.clear();
  (*slowest)->revoked = true;
  return true;
}

void PieceCache::KeepOnly(Wanted wanted) {
  absl::MutexLock lock(&mutex_);
  DropUnless(wanted_ = std::move(wanted));
}

void PieceCache::DropUnless(const Wanted& wanted) {
  // They are in order of version, or nearly, so the search ends at the first that is wanted.
  for (; !kept_.empty(); kept_.pop_front()) {
    const auto found = entries_.find(kept_.front());
    if (found == entries_.end() || !found->second.route) continue;
    if (wanted(found->second.version)) return;
    entries_.erase(found);
  }
  index_.Set(0).IgnoreError();
  if (entries_.empty()) entries_ = {};
}

int64_t PieceCache::EvictableBytes(Need) const { return account_.HeldBy(kRelayOwner); }

bool PieceCache::Evict(Need) {
  absl::MutexLock lock(&mutex_);
  carver_.Retire();
  const bool dropped = DropOldest() || RevokeSlowest();
  index_.Set(std::ssize(kept_) * kEntryBytes).IgnoreError();
  return dropped;
}

}  // namespace weightsync::distribute
