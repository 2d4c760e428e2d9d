#pragma once

#include <deque>
#include <list>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "agent/distribute/peers.h"
#include "agent/distribute/piece_source.h"

namespace weightsync::distribute {

// The frames that a rollout node holds for its readers: its ranks, its host copy, and the next node in a
// chain.
//
// Those that subscriptions bring stay until every rank has their version. Any other piece is fetched once for
// all the readers of its lane, by a thread of its own, and stays until each has had it. So a relay holds only
// what lies between its fastest reader and its slowest. When it has no more room it waits for the slowest,
// and after a while leaves that one to fetch for itself. Thread-safe.
class PieceCache final : public memory::Evictable {
 public:
  // An engine rank of this node.
  struct Reader {
    uint64_t lane;
    uint64_t held;       // Its version, or zero.
    bool via_host_copy;  // All such ranks of a lane count as one.
  };

  PieceCache(const Account& account, const Peers& peers);

  store::FrameLog& prefetched() { return prefetched_; }
  // With nothing, the member is no reader any more.
  void SetReader(uint64_t member, std::optional<Reader> reader);
  // How many readers on this node are going to want what the search does.
  int LocalReaders(const Search& search) const;
  // Answers from what the lane has fetched or is fetching. If another reader is expected, it fetches the rest
  // from `upstream`, unless that is null.
  absl::Status Get(Search& search, PieceSource::Requests requests, PieceSource::Handler handler,
                   PieceSource* upstream);
  // Drops what was fetched of the versions that fail the test, and awaits no reader of those.
  using Wanted = std::function<bool(uint64_t version)>;
  void KeepOnly(Wanted wanted);

  int64_t EvictableBytes(Need) const override;
  bool Evict(Need) override;

 private:
  using Key = std::tuple<uint64_t, uint64_t, uint64_t>;  // A lane, a piece and its target.
  // What one call of Get has been promised.
  struct Lease {
    std::deque<std::pair<PieceRequest*, std::vector<Frame>>> ready;
    size_t pending = 0;
    bool revoked = false;
  };
  struct Entry {
    uint64_t version;
    int unread;                               // By the readers that have no lease on it yet.
    std::optional<std::vector<Frame>> route;  // Nothing while it is being fetched.
    absl::InlinedVector<std::pair<std::shared_ptr<Lease>, PieceRequest*>, 2> waiting;
  };

  static Key KeyOf(const Search& search, const PieceRequest& request) {
    return {search.lane, request.id(), request.target.value_or(0)};
  }
  // Returns copies of the requests that the caller must fetch, for so many readers.
  std::vector<PieceRequest> Register(const Search& search, PieceSource::Requests requests, int readers,
                                     const std::shared_ptr<Lease>& lease);
  void Fetch(Search search, std::vector<PieceRequest>& claimed, PieceSource& upstream);
  absl::StatusOr<Bytes> AwaitRoom(int64_t bytes, const Search& search, Time due)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // With no frames, the piece did not come.
  void Settle(const Key& key, const std::vector<Frame>& route, bool searched)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Consume(Search& search, Lease& lease, bool fetching, PieceSource::Handler handler);
  void DropUnless(const Wanted& wanted) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool DropOldest() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool RevokeSlowest() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Account account_;
  const Peers& peers_;
  store::FrameLog prefetched_;
  mutable absl::Mutex mutex_;
  std::map<uint64_t, Reader> readers_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<Key, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  uint64_t newest_ ABSL_GUARDED_BY(mutex_) = 0;  // The version of the last entry to be made.
  // For readers to come, the oldest first. Some may have gone.
  std::deque<Key> kept_ ABSL_GUARDED_BY(mutex_);
  Wanted wanted_ ABSL_GUARDED_BY(mutex_) = [](uint64_t) { return true; };
  memory::Carver carver_ ABSL_GUARDED_BY(mutex_);
  memory::Charge index_ ABSL_GUARDED_BY(mutex_);
  std::list<std::shared_ptr<Lease>> leases_ ABSL_GUARDED_BY(mutex_);
  Time heard_ ABSL_GUARDED_BY(mutex_);              // When any fetch last showed a sign of life.
  uint64_t unawaited_ ABSL_GUARDED_BY(mutex_) = 0;  // A version whose absent readers are no longer awaited.
  const std::shared_ptr<const void> offer_;         // Last, so that it is withdrawn first.
};

// The least room in which a relay keeps its links busy.
int64_t RelayWindowBytes(int64_t limit);

}  // namespace weightsync::distribute
