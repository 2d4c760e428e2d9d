#include "agent/sync/inbox.h"

#include "absl/container/flat_hash_set.h"
#include "common/status.h"

namespace weightsync {

void Inbox::Follow(uint64_t member, const std::shared_ptr<const Needs>& needs, uint64_t version) {
  absl::MutexLock lock(&mutex_);
  if (std::exchange(followers_[member], {needs, version}).needs != needs) Resubscribe();
  Trim();
}

void Inbox::Unfollow(uint64_t member) {
  absl::MutexLock lock(&mutex_);
  if (followers_.erase(member) == 0) return;
  Resubscribe();
  Trim();
}

void Inbox::SetFeeders(std::vector<std::string> feeders) {
  absl::MutexLock lock(&mutex_);
  if (feeders == feeders_) return;
  feeders_ = std::move(feeders);
  for (const auto& [source, subscription] : feeds_) subscription.feed->SetFeeders(feeders_);
}

uint64_t Inbox::Floor() const {
  uint64_t floor = UINT64_MAX;
  for (const auto& [member, follower] : followers_) floor = std::min(floor, follower.version);
  return floor;
}

void Inbox::Trim() {
  const uint64_t floor = Floor();
  uint64_t unneeded = floor;
  for (const auto& [source, subscription] : feeds_)
    unneeded = std::min(unneeded, subscription.feed->Reach(floor));
  frames_.DropThrough(unneeded);
}

void Inbox::Resubscribe() {
  struct Wanted {
    uint64_t key = 0;
    pb::FeedRequest request;
    std::shared_ptr<Supplier> supplier;
  };
  std::map<std::string, Wanted> wanted;
  absl::flat_hash_set<uint64_t> seen;
  double bytes = 0;
  for (const auto& [member, follower] : followers_) {
    size_t fresh = 0;
    size_t all = 0;
    for (const auto& [source, need] : follower.needs->by_source) {
      Wanted& feed = wanted[source];
      feed.supplier = need.supplier;
      all += need.pieces.size();
      for (const Piece& piece : need.pieces) {
        if (!seen.insert(piece.id).second) continue;
        ++fresh;
        feed.key += piece.id;
        *feed.request.add_pieces() = piece.ToMessage();
      }
    }
    if (fresh > 0)
      bytes +=
          static_cast<double>(follower.needs->bytes) * static_cast<double>(fresh) / static_cast<double>(all);
  }
  // Past one whole copy of the pieces, older versions cost more to keep than to fetch again.
  frames_.SetCapacity(static_cast<int64_t>(bytes));

  std::map<std::string, Subscription> old = std::exchange(feeds_, {});
  for (auto& [source, entry] : wanted) {
    uint64_t passed = Floor();
    if (const auto found = old.find(source); found != old.end()) {
      if (found->second.key == entry.key) {
        feeds_.insert(old.extract(found));
        continue;
      }
      found->second.feed->Stop();
      passed = std::max(passed, found->second.feed->progress().passed);
    }
    entry.request.set_sync(account_.sync);
    entry.request.set_source(source);
    entry.request.set_after_version(passed);
    entry.request.set_max_bytes(account_.ledger.Headroom(account_.sync) / std::ssize(wanted));
    feeds_[source] = {entry.key, std::make_shared<Feed>(context_, frames_, entry.supplier,
                                                        std::move(entry.request), feeders_)};
  }
  for (const auto& [source, subscription] : old) subscription.feed->Stop();
}

std::shared_ptr<Feed> Inbox::FeedFrom(const std::string& source) const {
  absl::ReaderMutexLock lock(&mutex_);
  const auto found = feeds_.find(source);
  return found == feeds_.end() ? nullptr : found->second.feed;
}

std::optional<std::vector<Frame>> Inbox::Take(const std::string& source, uint64_t version, uint64_t piece,
                                              std::optional<uint64_t> held, uint64_t target, const Wait& wait,
                                              const std::function<void()>& before_waiting) {
  while (true) {
    const std::shared_ptr<Feed> feed = FeedFrom(source);
    const Feed::Progress seen = feed != nullptr ? feed->progress() : Feed::Progress{.live = false};
    if (auto route = frames_.Route(piece, held, target)) return route;
    if (!seen.live || seen.passed >= version) return std::nullopt;
    before_waiting();
    if (!feed->AwaitNews(seen, wait)) return std::nullopt;
  }
}

absl::Status Inbox::Relay(const pb::FeedRequest& request, const Wait& wait, const ParcelHandler& handler) {
  // The coordinator names a feeder as it answers that node's ranks, which subscribe a moment later.
  constexpr std::chrono::milliseconds kLookAgain(10);
  const Time deadline = Clock::now() + context_.patience() / 2;
  std::shared_ptr<Feed> feed;
  for (std::shared_ptr<Feed> lacking; feed == nullptr;) {
    const std::shared_ptr<Feed> present = FeedFrom(request.source());
    if (present != nullptr && present != lacking && present->Covers(request)) {
      feed = present;
    } else if (Clock::now() > deadline || !wait.interrupt.Sleep(kLookAgain)) {
      return Unavailable("it does not follow those pieces.");
    }
    lacking = present;
  }
  return feed->Relay(request, wait, handler, [this] {
    absl::MutexLock lock(&mutex_);
    Trim();
  });
}

}  // namespace weightsync
