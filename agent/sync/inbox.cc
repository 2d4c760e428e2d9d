#include "agent/sync/inbox.h"

#include "absl/container/flat_hash_set.h"
#include "common/status.h"

namespace weightsync {
namespace {

constexpr std::chrono::milliseconds kFeedRetryDelay(500);

}  // namespace

Inbox::~Inbox() {
  absl::MutexLock lock(&membership_);
  feeds_.clear();
}

void Inbox::Follow(uint64_t member, const std::shared_ptr<const Needs>& needs, uint64_t version) {
  absl::MutexLock lock(&membership_);
  const bool changed = std::exchange(followers_[member], {needs, version}).needs != needs;
  Trim();
  if (changed) Resubscribe();
}

void Inbox::Unfollow(uint64_t member) {
  absl::MutexLock lock(&membership_);
  if (followers_.erase(member) == 0) return;
  Resubscribe();
  Trim();
}

void Inbox::Trim() {
  uint64_t floor = UINT64_MAX;
  for (const auto& [member, follower] : followers_) floor = std::min(floor, follower.version);
  {
    absl::MutexLock lock(&mutex_);
    floor_ = floor;
  }
  frames_.DropThrough(floor);
}

void Inbox::Resubscribe() {
  std::map<std::string, std::pair<std::unique_ptr<Feed>, std::shared_ptr<Supplier>>> wanted;
  absl::flat_hash_set<uint64_t> seen;
  double bytes = 0;
  for (const auto& [member, follower] : followers_) {
    size_t fresh = 0;
    size_t all = 0;
    for (const auto& [source, need] : follower.needs->by_source) {
      auto& [feed, supplier] = wanted[source];
      if (feed == nullptr) feed = std::make_unique<Feed>();
      supplier = need.supplier;
      all += need.pieces.size();
      for (const Piece& piece : need.pieces) {
        if (!seen.insert(piece.id).second) continue;
        ++fresh;
        feed->key += piece.id;
        *feed->request.add_pieces() = piece.ToMessage();
      }
    }
    if (fresh > 0)
      bytes +=
          static_cast<double>(follower.needs->bytes) * static_cast<double>(fresh) / static_cast<double>(all);
  }
  // Past one whole copy of the pieces, older versions cost more to keep than to fetch again.
  frames_.SetCapacity(static_cast<int64_t>(bytes));

  std::erase_if(feeds_, [&](const auto& entry) {
    const auto found = wanted.find(entry.first);
    return found == wanted.end() || found->second.first->key != entry.second->key;
  });
  absl::MutexLock lock(&mutex_);
  std::erase_if(progress_, [&](const auto& entry) { return !wanted.contains(entry.first); });
  for (auto& [source, entry] : wanted) {
    if (feeds_.contains(source)) continue;
    Feed& feed = *(feeds_[source] = std::move(entry.first));
    feed.request.set_sync(account_.sync);
    feed.request.set_max_bytes(account_.ledger.Headroom(account_.sync) / std::ssize(wanted));
    Progress& progress = progress_[source];
    progress.passed = std::max(progress.passed, floor_);
    progress.live = true;
    feed.thread = std::jthread(
        [this, source = source, supplier = entry.second, &feed] { Run(source, *supplier, feed); });
  }
}

void Inbox::Run(const std::string& source, Supplier& supplier, Feed& feed) {
  do {
    {
      absl::MutexLock lock(&mutex_);
      Progress& progress = progress_[source];
      progress.passed = std::max(progress.passed, floor_);
      progress.live = true;
      feed.request.set_after_version(progress.passed);
    }
    // Its failures are the next fetch's to report.
    supplier
        .Feed(feed.request, {Time::max(), feed.stop},
              [&](pb::Parcel&& parcel, const Cargo&) { return Stage(source, parcel); })
        .IgnoreError();
    absl::MutexLock lock(&mutex_);
    progress_[source].live = false;
  } while (feed.stop.Sleep(kFeedRetryDelay));
}

absl::Status Inbox::Stage(const std::string& source, const pb::Parcel& parcel) {
  for (const pb::Delivery& delivery : parcel.deliveries()) {
    for (const std::string& frame : delivery.frames()) {
      // A frame that is damaged, or that there is no room for, is fetched again by the round.
      if (const auto header = CheckFrame(frame); header.ok())
        frames_.Add(parcel.version(), *header, frame).IgnoreError();
    }
  }
  absl::MutexLock lock(&mutex_);
  if (parcel.version() <= floor_) frames_.DropThrough(floor_);
  Progress& progress = progress_[source];
  ++progress.parcels;
  if (parcel.version() > 0)
    progress.passed = std::max(progress.passed, parcel.version() - (parcel.closed() ? 0 : 1));
  return absl::OkStatus();
}

std::optional<std::vector<Frame>> Inbox::Take(const std::string& source, uint64_t version, uint64_t piece,
                                              std::optional<uint64_t> held, uint64_t target, const Wait& wait,
                                              const std::function<void()>& before_waiting) {
  const auto look = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    const auto found = progress_.find(source);
    return found == progress_.end() ? Progress() : found->second;
  };
  while (true) {
    mutex_.ReaderLock();
    const Progress seen = look();
    mutex_.ReaderUnlock();
    if (auto route = frames_.Route(piece, held, target)) return route;
    if (!seen.live || seen.passed >= version) return std::nullopt;

    before_waiting();
    bool interrupted = false;
    const Interrupt::Watch watch(wait.interrupt, [&](const absl::Status&) {
      absl::MutexLock lock(&mutex_);
      interrupted = true;
    });
    absl::MutexLock lock(&mutex_);
    const bool news = AwaitUntil(mutex_, wait.deadline, [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      const Progress now = look();
      return interrupted || !now.live || now.parcels != seen.parcels || now.passed != seen.passed;
    });
    if (!news || interrupted) return std::nullopt;
  }
}

}  // namespace weightsync
