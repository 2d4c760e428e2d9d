#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "agent/checker/snapshot.h"
#include "agent/checker/verifier.h"
#include "agent/sync/base.h"
#include "agent/sync/decoded_deltas.h"
#include "agent/sync/depot.h"
#include "agent/sync/fetch.h"
#include "agent/sync/history.h"
#include "agent/sync/inbox.h"
#include "agent/sync/origin.h"
#include "agent/sync/port.h"
#include "agent/sync/stopwatch.h"

namespace weightsync {

// What one rank's update has come to, over all the rounds that it took.
struct Tally {
  int64_t wire_bytes = 0;
  // The sizes of the pieces that were written, by how they came.
  int64_t delta_bytes = 0;
  int64_t whole_bytes = 0;
  int64_t whole_pieces = 0;    // Repairs, resets and offloads aside.
  int64_t reset_pieces = 0;    // Written because the checker had scrambled them.
  int64_t rescued_pieces = 0;  // Those of them that no node had.
  int64_t repaired = 0;
  std::string first_repaired;
  int64_t woken_pieces = 0;  // Written after an offload.
  bool waking = false;
  bool base_unchecked = false;  // The engine has a frozen base, and none of it is in its target.
  std::string base_refusal;     // Why the node keeps no base, although it should.
  std::string detour;           // See pb::Parcel.
  std::string silent_feeder;    // See Inbox::Bypassed.
  bool resent = false;          // spec.transfer.fullEvery has been carried out.
  Mishaps mishaps;
  Stopwatch stopwatch;
};

inline int64_t SizeOf(const std::vector<Frame>& frames) {
  int64_t bytes = 0;
  for (const Frame& frame : frames) bytes += frame.size();
  return bytes;
}

struct SinkContext {
  std::string sync;
  std::string node;
  const HostKernels& kernels;
  const Account& account;
  const FrameLog& own_deltas;  // Of this node's trainer ranks.
  Origin& origin;
  const History& history;
  Inbox& inbox;
  Depot& depot;
  Base& base;
  std::function<std::shared_ptr<Supplier>(const std::string& address)> dial;
  RelayDialer dial_relay;
};

// Brings one engine rank's memory to a version. What is sent follows from what is held: nothing for a
// piece that has the target's fingerprint, deltas where they lead there, and otherwise the whole piece.
// Used from the rank's thread.
class Sink {
 public:
  struct Entry {
    Piece piece;
    Region region;
    uint32_t source;
    bool frozen;
    bool local;         // Its source is this node.
    bool streamed;      // It has memory in the rank only on its way to the loader.
    bool tied = false;  // Another entry has the same piece.
    uint64_t target = 0;
    bool deferred = false;  // Its target will come with it.
    bool damaged = false;   // It failed verification, and has not been written since.
    // A streamed piece is always written whole. It counts as the deltas that brought the node's copy on.
    std::optional<int64_t> delta_size;
  };

  Sink(const SinkContext& context, uint64_t member, const Port& port)
      : context_(context), member_(member), port_(port), decoded_(context.account, port.name) {}
  ~Sink() { Unfollow(); }

  // Zero if it has no plan.
  uint64_t plan_key() const { return plan_key_; }
  void DropPlan() { plan_key_ = 0; }
  // The memory may have changed in any way.
  void Forget() { verifier_.Forget(); }
  // The engine's own code has run.
  void Age() { verifier_.Age(); }
  // The round on `version` has succeeded on every rank.
  void Reached(uint64_t version, Tally& tally);
  void Unfollow() { context_.inbox.Unfollow(member_); }
  // The node's copies of the pieces that come from other nodes, or null.
  void SetBase(std::shared_ptr<const PieceSet> base) { base_ = std::move(base); }

  absl::Status Replan(const pb::SinkPlan& plan, uint64_t key);
  // Does what it can for a round on `version` without touching the engine: learns the targets, and checks and
  // decodes the deltas as they arrive. It may be cut short, and then goes on from there.
  void Prepare(uint64_t version, const Wait& wait);
  void DropPrepared();
  // `rescue` is what the engine held before the checker scrambled it, or null.
  absl::StatusOr<pb::Done> Run(const pb::Round& round, const Snapshot* rescue, const Wait& wait,
                               Tally& tally);

  // Whether the engine holds something else than the frozen base of the round's version.
  absl::StatusOr<bool> LacksBase(const pb::Round& round, const Wait& wait, Tally& tally);

  const std::vector<Entry>& entries() const { return entries_; }
  // The version that their targets are of.
  uint64_t described() const { return plan_key_ != 0 ? described_ : 0; }
  const std::shared_ptr<const Needs>& needs() const { return needs_; }
  // For the version that it has just reached.
  pb::Receipt Receipt(const pb::Outcome& outcome) const;
  // Null if the base does not have it.
  StoredPiece* Stored(const Entry& entry) const;
  std::string NameOf(const Entry& entry) const;
  int64_t elements() const;
  // In order, the views of memory that the plan does not write. None if there is no plan.
  std::vector<uint32_t> UnwrittenViews() const;
  // The shards that the plan writes and does not hold frozen.
  absl::flat_hash_set<uint32_t> TrainedShards() const;

 private:
  // The arguments of one Run.
  struct Job {
    const pb::Round& round;
    const Snapshot* rescue;
    const Wait& wait;
    Tally& tally;
    Ways ways;
    pb::Done done;
    std::shared_ptr<const void> base_hold;
    absl::flat_hash_set<uint64_t> counted;  // The tied pieces whose bytes the present Apply has counted.
    // Written from loans, and yet to be seen to have landed. Each with whether it counts as a delta.
    std::vector<std::pair<size_t, bool>> lent;
  };

  // How far Prepare has come.
  struct Prepared {
    uint64_t version = 0;
    uint64_t incarnation = 0;
    std::vector<pb::Description> descriptions;  // By source.
    size_t decoded = 0;                         // Entries.
  };

  // After a loan has failed, a piece comes as a frame.
  enum class Sending { kAsHeld, kWhole, kFramed, kRepair };
  // The pieces that one source is to send. A tied tensor is one piece in two places, and is fetched once.
  struct Fetching {
    const Peer* source;
    std::vector<Peer::Want> wants;
    std::vector<std::vector<size_t>> places;  // For each want, its entries.
  };

  Job JobFor(const pb::Round& round, const Snapshot* rescue, const Wait& wait, Tally& tally) const;
  // By source, the entries and then the twins.
  std::vector<std::vector<Entry*>> EntriesBySource();
  absl::Status Describe(Job& job);
  absl::Status CheckTwins() const;
  absl::Status Survey(Job& job, bool all);
  // Marks those of the pieces that are not their targets.
  absl::StatusOr<std::vector<size_t>> FindDamage(const Job& job, const std::vector<size_t>& pieces);
  // Sends those again.
  absl::Status Mend(Job& job, const std::vector<size_t>& pieces);

  // sink_loading.cc
  // Passes every streamed tensor to the engine's loader, each verified first.
  absl::Status Load(Job& job);
  // `hook` names some of the loader's tensors, and these are their pieces.
  absl::Status Stage(Job& job, pb::Hook hook, const std::vector<size_t>& pieces);
  std::optional<int64_t> DeltaSize(const Entry& entry, std::optional<uint64_t> held) const;

  // sink_writing.cc
  // Brings the given pieces to their targets.
  absl::Status Apply(Job& job, const std::vector<size_t>& pieces, Sending sending);
  // The checked route that this node has for a piece. It waits for one that is on its way.
  std::optional<std::vector<Frame>> FindRoute(const Entry& entry, uint64_t version,
                                              std::optional<uint64_t> held, uint64_t target, const Wait& wait,
                                              const std::function<void()>& before_waiting) const;
  // Writes a piece from what this node has. False if it has nothing for it.
  absl::StatusOr<bool> WriteNearby(Job& job, Pass& pass, size_t index, Sending sending, const Pace& pace);
  // Writes those that can be read from this node's trainer ranks, and leaves the rest in `pieces`.
  absl::Status WriteLive(Job& job, Pass& pass, std::vector<size_t>& pieces, bool whole);
  absl::Status WriteLoan(Job& job, Pass& pass, size_t index, const Loan& loan);
  // Counts the loans that have landed, and returns the others.
  std::vector<size_t> SettleLoans(Job& job);
  void CountWire(Job& job, const Entry& entry, int64_t bytes) const;
  void CountWrite(Job& job, Entry& entry, bool delta) const;
  // For a piece that no node has. The rescue copy is trusted only if it has the trainer's fingerprint.
  absl::Status Rescue(Job& job, Pass& pass, size_t index);
  std::vector<Fetching> ListFetches(const std::vector<size_t>& pieces, bool whole) const;
  // Fetches by way of the depot, and leaves in `fetches` what did not come.
  absl::Status Share(Job& job, Pass& pass, std::vector<Fetching>& fetches);
  absl::Status Fetch(Job& job, Pass& pass, Fetching& fetch, Pace* pace);
  absl::Status Write(Job& job, Pass& pass, size_t index, std::vector<Frame> frames);

  const SinkContext& context_;
  const uint64_t member_;
  const Port& port_;
  Verifier verifier_;
  uint64_t plan_key_ = 0;
  std::vector<Peer> peers_;
  std::vector<Entry> entries_;
  std::vector<Entry> twins_;
  std::shared_ptr<const Needs> needs_ = std::make_shared<Needs>();
  std::shared_ptr<const PieceSet> base_;
  uint64_t described_ = 0;
  uint64_t reached_ = 0;
  pb::Receipt blank_receipt_;
  Prepared prepared_;
  DecodedDeltas decoded_;
};

}  // namespace weightsync
