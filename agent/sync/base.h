#pragma once

#include <functional>
#include <map>
#include <memory>
#include <thread>

#include "agent/store/piece_store.h"
#include "agent/sync/inbox.h"
#include "agent/sync/source.h"

namespace weightsync {

// What a node keeps for its engines, so that they can give their memory up or start again. Pieces from this
// node's own trainer ranks are in their store, which this only asks to stay. Those from other nodes are
// here, once for all ranks, and a thread rolls them forward as versions are committed. Thread-safe.
class Base {
 public:
  // Is told whether all of a member's pieces have reached a version.
  using Progress = std::function<void(uint64_t member, uint64_t version, bool reached)>;

  Base(const Account& account, const HostKernels& kernels, Inbox& inbox, Source& source, Progress progress)
      : account_(account),
        kernels_(kernels),
        inbox_(inbox),
        source_(source),
        progress_(std::move(progress)) {}
  ~Base() { Stop(); }
  // Nothing advances after this, and no progress is told.
  void Stop();

  // The member wants a base, and has these needs of other nodes. They start out empty, unless another claim
  // has them. It holds `version`, or is about to. Fails with a BudgetError, and then claims none of them.
  absl::StatusOr<std::shared_ptr<const PieceSet>> Claim(uint64_t member,
                                                        const std::shared_ptr<const Needs>& needs,
                                                        uint64_t version, std::optional<uint32_t> numa_node);
  // While its engine cannot fill its empty pieces, they are fetched.
  void SetAway(uint64_t member, bool away, bool tell_progress);
  // The claim lasts until then, for the member's successor.
  void Leave(uint64_t member, Time until);
  // With no member, everyone's.
  void Drop(std::optional<uint64_t> member);
  bool claimed() const;
  uint64_t passed() const;

  void SetTimeout(Duration timeout);
  void Commit(uint64_t version);

  // Waits until the pieces have been brought to `version`, as far as they can be. Until the result is
  // dropped, only another Hold moves them on.
  std::shared_ptr<const void> Hold(uint64_t version, const Wait& wait);
  // For another node: waits as Hold does, if there is a base and the version is committed.
  void CatchUp(uint64_t version, const Wait& wait);
  // A whole frame for another node, if some claim has the piece with that fingerprint.
  std::optional<Frame> Read(uint64_t piece, uint64_t target) const;

 private:
  struct Holding {
    uint64_t follower = 0;  // Its name in the inbox.
    std::shared_ptr<const Needs> needs;
    std::shared_ptr<const PieceSet> pieces;
    bool away = false;
    bool tell_progress = false;
    Time until = Time::max();
  };

  absl::StatusOr<PieceSet> Reserve(const Needs& needs, Holding& holding, std::optional<uint32_t> numa_node)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DropIf(const std::function<bool(uint64_t, const Holding&)>& ended)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Follow(const Holding& holding, uint64_t version);
  // The version to roll forward to now, or zero.
  uint64_t Due() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void Run();
  // Fails unless every piece that is wanted gets there. Clears `sparse` if a piece came whole from the inbox.
  absl::Status Advance(const Holding& holding, const std::string& source, uint64_t version, const Wait& wait,
                       bool& sparse);

  const Account account_;
  const HostKernels& kernels_;
  Inbox& inbox_;
  Source& source_;
  const Progress progress_;
  Interrupt stop_;
  mutable absl::Mutex mutex_;
  std::map<uint64_t, Holding> holdings_ ABSL_GUARDED_BY(mutex_);
  Duration timeout_ ABSL_GUARDED_BY(mutex_) = {};
  uint64_t committed_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t demanded_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t passed_ ABSL_GUARDED_BY(mutex_) = 0;  // The last version that it rolled forward to, or tried to.
  bool again_ ABSL_GUARDED_BY(mutex_) = false;   // That pass left out what is now wanted.
  bool working_ ABSL_GUARDED_BY(mutex_) = false;
  int holds_ ABSL_GUARDED_BY(mutex_) = 0;
  std::jthread thread_;  // From the first claim on.
};

}  // namespace weightsync
