#pragma once

#include <thread>

#include "agent/distribute/subscriptions.h"
#include "agent/publish/trainer_store.h"
#include "agent/store/stored_piece.h"

namespace weightsync::distribute {

struct Distribution;

// What a node keeps for its engines, so that they can give their memory up, start again, or feed a loader
// from deltas. Pieces from this node's own trainer ranks are in their store, which this only asks to stay.
// Those from other nodes are here, once for all ranks, and a thread rolls them forward as versions are
// committed. Thread-safe.
class HostCopy final : public memory::Evictable {
 public:
  // One plan's pieces, by id. Each lasts as long as some set has it.
  struct PieceSet {
    store::StoredPiece* Find(uint64_t id) const;

    absl::flat_hash_map<uint64_t, std::shared_ptr<store::StoredPiece>> pieces;
    int64_t bytes = 0;
    Grant index;
  };
  // What a rank's engine is doing.
  enum class Use {
    kAwake,    // It fills the pieces that are empty.
    kLoading,  // It has only a loader, or has left, so empty pieces are fetched. So they are while it sleeps.
    kAsleep,   // It has offloaded. The trainer's nodes could wake it too.
    kRelying,  // It has offloaded, and nothing else could wake it. Only then is its copy never evicted.
  };
  // Is told whether all of a sleeping member's pieces have reached a version.
  using Progress = std::function<void(uint64_t member, uint64_t version, bool reached)>;

  // The copy as a source, for one round or one query.
  class Reader final : public PieceSource {
   public:
    // With a `patience`, it waits that long for the copy to reach the version. See Pin.
    Reader(HostCopy& copy, std::optional<Duration> patience) : copy_(copy), patience_(patience) {}
    void Pin(const Search& search);
    absl::Status Get(Search& search, Requests requests, Handler handler) override;

   private:
    HostCopy& copy_;
    const std::optional<Duration> patience_;
    std::shared_ptr<const void> pin_;
  };

  HostCopy(Distribution& node, publish::TrainerStore& trainer_store, Progress progress);
  ~HostCopy() override { Stop(); }
  // Nothing advances after this, and no progress is told.
  void Stop();

  // The member wants a copy of these pieces. They start out empty, unless another claim has them. It holds
  // `version`, or is about to. Fails with a BudgetError, and then has none of them.
  absl::Status AddClaim(uint64_t member, const std::shared_ptr<const Interest>& interest, uint64_t version,
                        const Account& account);
  // It also makes a claim, with no pieces, if the member has none. `reported` asks for Progress.
  void SetUse(uint64_t member, Use use, bool reported = false);
  // Sets only how far the copy is protected from eviction, as the engine can still fill the pieces.
  void Protect(uint64_t member, Use use);
  // The claim lasts until then, for the member's successor.
  void Leave(uint64_t member, Time until);
  // With no member, everyone's.
  void Drop(std::optional<uint64_t> member);
  bool claimed() const {
    absl::ReaderMutexLock lock(&mutex_);
    return !claims_.empty();
  }
  // Null if the member has none.
  std::shared_ptr<const PieceSet> PiecesOf(uint64_t member) const;

  // Null unless some claim has the piece with that fingerprint.
  std::shared_ptr<const store::StoredPiece> Find(uint64_t piece, uint64_t fingerprint) const;

  void Commit(VersionId version) {
    absl::MutexLock lock(&mutex_);
    committed_ = version;
  }
  // The last version that it rolled forward to, or tried to.
  uint64_t passed() const {
    absl::ReaderMutexLock lock(&mutex_);
    return passed_;
  }
  // Waits until the pieces have been brought to `version`, as far as they can be. Until the result is
  // dropped, only another Pin moves them on.
  std::shared_ptr<const void> Pin(VersionId version, const Wait& wait);

  int64_t EvictableBytes(Need need) const override;
  bool Evict(Need need) override;

 private:
  struct Claim {
    bool follows() const { return pieces != nullptr && !interest->lists.empty(); }

    uint64_t follower = RandomId();  // Its name among the subscriptions.
    std::shared_ptr<const Interest> interest;
    std::shared_ptr<const PieceSet> pieces;  // Null if they were refused or evicted.
    uint64_t followed = 0;                   // It wants the changes after this version.
    Use use = Use::kAwake;
    bool fetches = false;  // Whether empty pieces are fetched.
    bool reported = false;
    Time until = Time::max();
  };

  // Those of the pieces that other claims have, with the size of all.
  PieceSet FindShared(const Interest& interest) const;
  std::map<uint64_t, Claim> claims() const {
    absl::ReaderMutexLock lock(&mutex_);
    return claims_;
  }
  // Changes the claims, and then tells the subscriptions and the trainer's store what has changed.
  void Change(absl::FunctionRef<void(std::map<uint64_t, Claim>&)> change)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);
  // The version to roll forward to now, or zero.
  VersionId Due() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void Run();
  // Fails unless every piece that is wanted gets there. Clears `sparse` if a piece came whole.
  absl::Status Advance(const Claim& claim, VersionId version, const Wait& wait, bool& sparse) const;

  Distribution& node_;
  publish::TrainerStore& trainer_store_;
  const Progress progress_;
  // Held while memory is granted, which may evict from here. So eviction takes only `mutex_`.
  absl::Mutex changing_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::jthread thread_ ABSL_GUARDED_BY(changing_);  // From the first claim on.
  mutable absl::Mutex mutex_;
  std::map<uint64_t, Claim> claims_ ABSL_GUARDED_BY(mutex_);
  VersionId committed_ ABSL_GUARDED_BY(mutex_);
  VersionId demanded_ ABSL_GUARDED_BY(mutex_);
  uint64_t passed_ ABSL_GUARDED_BY(mutex_) = 0;
  bool redo_pass_ ABSL_GUARDED_BY(mutex_) = false;  // The claims have changed since the last pass.
  bool running_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  Time expiry_ ABSL_GUARDED_BY(mutex_) = Time::max();
  std::shared_ptr<Interrupt> pass_ ABSL_GUARDED_BY(mutex_);  // Null unless one is under way.
  int pins_ ABSL_GUARDED_BY(mutex_) = 0;
  const std::shared_ptr<const void> offer_;  // Last, so that it is withdrawn first.
};

// What the ledger counts for each piece of a host copy, beside its bytes.
inline constexpr int64_t kTableBytesPerCopiedPiece = 96;

}  // namespace weightsync::distribute
