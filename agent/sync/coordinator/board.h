#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "agent/plan/replica_plan.h"
#include "agent/plan/samples.h"
#include "agent/sync/coordinator/team.h"
#include "common/spec.h"

namespace weightsync {

// How much longer the coordinator waits than the ranks it directs, and they than it in turn, so that
// the error that surfaces is the one nearest the cause.
inline constexpr std::chrono::milliseconds kGrace(500);

// The plans for one trainer layout. Replicas of the same layout share theirs, or their refusal.
class Plans {
 public:
  Plans(const Team& trainer, const Spec& spec, uint64_t key, bool may_share)
      : key_(key), trainer_(PlanTrainer(trainer.layouts(), spec.exclude, spec.lora, may_share)) {}
  // The replicas' plans point to the trainer's.
  Plans(const Plans&) = delete;
  Plans& operator=(const Plans&) = delete;

  uint64_t key() const { return key_; }
  const absl::StatusOr<TrainerPlan>& trainer() const { return trainer_; }

  // Of the first version under these plans, or a later one. Null if this coordinator has committed none.
  const TrainerSamples* samples() const { return samples_.get(); }
  bool wants_samples() const { return wants_samples_; }
  void WantSamples() { wants_samples_ = true; }
  // From the ranks' Done.
  void TakeSamples(const Team& trainer);

  // The team is complete.
  absl::StatusOr<const ReplicaPlan*> For(const Team& replica);
  // Takes the layouts of each group's present replicas, and drops all other plans. A group with no replica
  // keeps those it had: they are the best guess at what its restarting engines will need. The `refused`
  // layouts stay too, so that they are not planned again at each publish.
  void KeepOnly(std::map<std::string, std::set<uint64_t>> layouts, const std::set<uint64_t>& refused);
  // The plans that the trainer is to serve, by layout. Each of its nodes is sent its part of them in one
  // message, so a layout that does not fit beside the older ones is refused until it does. Fails if not even
  // the trainer's own blocks fit.
  absl::StatusOr<std::map<uint64_t, const ReplicaPlan*>> Serve(const Team& trainer);

 private:
  struct Entry {
    absl::StatusOr<ReplicaPlan> plan;
    uint64_t arrival;
    absl::Status crowding;
  };

  uint64_t key_;
  absl::StatusOr<TrainerPlan> trainer_;
  std::unique_ptr<TrainerSamples> samples_;
  bool wants_samples_ = true;
  std::optional<Load> own_load_;
  std::map<uint64_t, Entry> replicas_;
  uint64_t arrivals_ = 0;
  std::map<std::string, std::set<uint64_t>> kept_;
};

struct Commit {
  uint64_t version = 0;
  uint64_t incarnation = 0;  // Of the coordinator that made it.
  std::optional<int64_t> step;
  bool delta = false;
  // spec.transfer.fullEvery asks for every piece to be sent.
  bool whole = false;
  std::string reason;
  std::shared_ptr<Plans> plans;
  std::vector<std::string> nodes;  // By trainer rank.
  int64_t wire_bytes = 0;
  Time at;
  uint64_t previous = 0;  // The version that was committed before it.
  // A replica that has reached this version holds the frozen base, and has the pieces that marks apply to.
  uint64_t base_version = 0;
  bool frozen = false;     // It has a frozen base.
  bool marked = false;     // Its changes are from the AdamW detector.
  bool stored = false;     // The trainer's nodes keep all of it until the next.
  bool fast_link = false;  // See pb::Done::fast_link.
  std::string adapter;     // See pb::Ack::adapter.
  uint64_t unshared_key = 0;
  std::string copies_differ;

  pb::Outcome ToOutcome() const;
};

// What the trainer's state machine shows the replicas'.
struct Board {
  Spec spec;
  // Differs for each coordinator, so that a rank drops what it knew of another one's versions.
  uint64_t incarnation;
  std::optional<Commit> commit;
  // For the ranks that the trainer has now, if it has all of them.
  std::shared_ptr<Plans> upcoming;
  // Rises whenever pieces may have become obtainable.
  uint64_t supply = 0;
  // An earlier coordinator's commit may be taken up in a moment.
  bool recovering = false;
  // Identifies a trainer's layout whose copies have differed. Its ranks no longer share their sending.
  uint64_t unshared_key = 0;
  // See pb::Roster.
  std::string copies_differ;
  std::string detector_fallback;

  uint64_t committed() const { return commit ? commit->version : 0; }
};

}  // namespace weightsync
