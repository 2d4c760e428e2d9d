#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "agent/checker/snapshot.h"
#include "agent/checker/verifier.h"
#include "agent/sync/inbox.h"
#include "agent/sync/port.h"
#include "agent/sync/stopwatch.h"

namespace weightsync {

// What one rank's update has come to, over all the rounds that it took.
struct Tally {
  int64_t wire_bytes = 0;
  // The sizes of the pieces that were written, by how they came.
  int64_t delta_bytes = 0;
  int64_t whole_bytes = 0;
  int64_t whole_pieces = 0;    // Repairs and resets aside.
  int64_t reset_pieces = 0;    // Written because the checker had scrambled them.
  int64_t rescued_pieces = 0;  // Those of them that no node had.
  int64_t repaired = 0;
  std::string first_repaired;
  bool resent = false;  // spec.transfer.fullEvery has been carried out.
  Stopwatch stopwatch;
};

struct SinkContext {
  std::string sync;
  std::string node;
  const Kernels& kernels;
  Inbox& inbox;
  std::function<std::shared_ptr<Supplier>(const std::string& address)> dial;
};

// Brings one engine rank's memory to a version. What is sent follows from what is held: nothing for a
// piece that has the target's fingerprint, deltas where they lead there, and otherwise the whole piece.
// Used from the rank's thread.
class Sink {
 public:
  Sink(const SinkContext& context, uint64_t member, const Port& port)
      : context_(context), member_(member), port_(port), verifier_(context.kernels) {}
  ~Sink() { context_.inbox.Unfollow(member_); }

  // Zero if it has no plan.
  uint64_t plan_key() const { return plan_key_; }
  void DropPlan() { plan_key_ = 0; }
  // The memory may have changed in any way.
  void Forget() { verifier_.Forget(); }
  // The engine's own code has run.
  void Age() { verifier_.Age(); }
  // The round on `version` has succeeded on every rank.
  void Reached(uint64_t version) { context_.inbox.Follow(member_, needs_, version); }

  absl::Status Replan(const pb::SinkPlan& plan, uint64_t key);
  // `rescue` is what the engine held before the checker scrambled it, or null.
  absl::StatusOr<pb::Done> Run(const pb::Round& round, const Snapshot* rescue, const Wait& wait,
                               Tally& tally);

  int64_t elements() const;
  // The shards that the plan writes and does not hold frozen.
  absl::flat_hash_set<uint32_t> TrainedShards() const;

 private:
  struct Entry {
    Piece piece;
    Region region;
    uint32_t source;
    bool frozen;
    uint64_t target = 0;
    bool damaged = false;  // It failed verification, and has not been written since.
  };
  struct Peer {
    std::string address;
    std::shared_ptr<Supplier> supplier;
  };
  // The arguments of one Run.
  struct Job {
    const pb::Round& round;
    const Snapshot* rescue;
    const Wait& wait;
    Tally& tally;
    pb::Done done;
  };

  absl::Status Describe(Job& job);
  absl::Status CheckTwins() const;
  absl::Status Survey(Job& job, bool all);
  // Brings the given pieces to their targets.
  absl::Status Apply(Job& job, const std::vector<size_t>& pieces, bool whole);
  // For a piece that no node has. The rescue copy is trusted only if it has the trainer's fingerprint.
  absl::Status Rescue(Job& job, Pass& pass, size_t index);
  absl::Status Fetch(Job& job, Pass& pass, const Peer& peer, const std::vector<size_t>& pieces, bool whole);
  absl::Status Write(Job& job, Pass& pass, size_t index, const std::vector<Frame>& frames);
  // Marks the pieces that were read back and are not their targets.
  absl::StatusOr<std::vector<size_t>> FindDamage(const Job& job);
  std::string NameOf(const Entry& entry) const;

  const SinkContext& context_;
  const uint64_t member_;
  const Port& port_;
  Verifier verifier_;
  uint64_t plan_key_ = 0;
  std::vector<Peer> peers_;
  std::vector<Entry> entries_;
  std::vector<Entry> twins_;
  std::shared_ptr<const Needs> needs_ = std::make_shared<Needs>();
  uint64_t described_ = 0;  // The version that the targets are of.
};

}  // namespace weightsync
