#include "agent/sync/inbox.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/hash/hash.h"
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

void Inbox::SetFeeders(const pb::Retain& retain) {
  Feeders feeders;
  for (const pb::Retain::Feeders& lane : retain.feeders())
    feeders[lane.lane()] = {lane.nodes().begin(), lane.nodes().end()};
  absl::MutexLock lock(&mutex_);
  if (feeders == feeders_) return;
  const std::map<uint64_t, uint64_t> leaders = Leaders();
  feeders_ = std::move(feeders);
  if (Leaders() != leaders) Resubscribe();
  for (const auto& [source, subscription] : feeds_) subscription.feed->SetFeeders(feeders_);
}

std::string Inbox::Bypassed(uint64_t after) const {
  absl::ReaderMutexLock lock(&mutex_);
  for (const auto& [source, subscription] : feeds_) {
    if (std::string bypassed = subscription.feed->Bypassed(after); !bypassed.empty()) return bypassed;
  }
  return "";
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

std::map<uint64_t, uint64_t> Inbox::Leaders() const {
  std::map<uint64_t, uint64_t> leaders;
  for (const auto& [member, follower] : followers_) leaders[follower.needs->lane] = 0;
  std::map<std::vector<std::string>, uint64_t> first;
  for (auto& [lane, leader] : leaders)
    leader = first.try_emplace(FeedersOf(feeders_, lane), lane).first->second;
  return leaders;
}

// Also sizes the log for them.
std::map<std::string, Inbox::Wanted> Inbox::ListWanted() {
  const std::map<uint64_t, uint64_t> leaders = Leaders();
  std::vector<const Needs*> all_needs;
  for (const auto& [member, follower] : followers_) all_needs.push_back(follower.needs.get());
  // A piece that two lanes share comes once, and from a feeder if either has one.
  std::ranges::stable_sort(all_needs, {}, [&](const Needs* needs) ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return std::pair(!feeders_.contains(needs->lane), needs->lane);
  });
  std::map<std::string, Wanted> wanted;
  absl::flat_hash_set<uint64_t> seen;
  double bytes = 0;
  for (const Needs* needs : all_needs) {
    const uint64_t leader = leaders.at(needs->lane);
    size_t fresh = 0;
    size_t all = 0;
    for (const auto& [source, need] : needs->by_source) {
      all += need.pieces.size();
      Wanted& feed = wanted[source];
      feed.supplier = need.supplier;
      for (const Piece& piece : need.pieces) {
        if (!seen.insert(piece.id).second) continue;
        ++fresh;
        feed.key += absl::HashOf(piece.id, leader);
        *feed.strands[leader].add_pieces() = piece.ToMessage();
      }
    }
    if (fresh > 0)
      bytes += static_cast<double>(needs->bytes) * static_cast<double>(fresh) / static_cast<double>(all);
  }
  std::erase_if(wanted, [](const auto& feed) { return feed.second.strands.empty(); });
  // Past one whole copy of the pieces, older versions cost more to keep than to fetch again.
  frames_.SetCapacity(static_cast<int64_t>(bytes));
  return wanted;
}

void Inbox::Resubscribe() {
  std::map<std::string, Wanted> wanted = ListWanted();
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
    const int64_t room =
        account_.ledger.Headroom(account_.sync) / std::ssize(wanted) / std::ssize(entry.strands);
    for (auto& [lane, request] : entry.strands) {
      request.set_sync(account_.sync);
      request.set_source(source);
      request.set_max_bytes(room);
    }
    feeds_[source] = {entry.key, std::make_shared<Feed>(context_, frames_, entry.supplier, passed,
                                                        std::move(entry.strands), feeders_)};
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

uint64_t Inbox::Staged(uint64_t version) const {
  absl::ReaderMutexLock lock(&mutex_);
  for (const auto& [source, subscription] : feeds_) {
    const Feed::Progress progress = subscription.feed->progress();
    if (progress.live) version = std::min(version, progress.passed);
  }
  return version;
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
