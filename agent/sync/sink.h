#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "agent/checker/snapshot.h"
#include "agent/checker/verifier.h"
#include "agent/sync/base.h"
#include "agent/sync/depot.h"
#include "agent/sync/fetch.h"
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
  int64_t whole_pieces = 0;    // Repairs, resets and offloads aside.
  int64_t reset_pieces = 0;    // Written because the checker had scrambled them.
  int64_t rescued_pieces = 0;  // Those of them that no node had.
  int64_t repaired = 0;
  std::string first_repaired;
  int64_t woken_pieces = 0;  // Written after an offload.
  bool waking = false;
  std::string base_refusal;   // Why the node keeps no base, although it should.
  std::string detour;         // See pb::Parcel.
  std::string silent_feeder;  // See Inbox::Bypassed.
  bool resent = false;        // spec.transfer.fullEvery has been carried out.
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
  const Kernels& kernels;
  const Account& account;
  const FrameLog& own_deltas;  // Of this node's trainer ranks.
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
    bool local;     // Its source is this node.
    bool streamed;  // It has memory in the rank only on its way to the loader.
    uint64_t target = 0;
    bool deferred = false;  // Its target will come with it.
    bool damaged = false;   // It failed verification, and has not been written since.
    // A streamed piece is always written whole. It counts as the deltas that brought the node's copy on.
    std::optional<int64_t> delta_size;
  };

  Sink(const SinkContext& context, uint64_t member, const Port& port)
      : context_(context), member_(member), port_(port) {}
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
    std::vector<size_t> unread;  // Written through a device window, and yet to be read back.
  };

  enum class Sending { kAsHeld, kWhole, kRepair };
  // The pieces that one source is to send. A tied tensor is one piece in two places, and is fetched once.
  struct Fetching {
    const Peer* source;
    std::vector<Peer::Want> wants;
    std::vector<std::vector<size_t>> places;  // For each want, its entries.
  };

  Job JobFor(const pb::Round& round, const Snapshot* rescue, const Wait& wait, Tally& tally) const;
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
  // The frames for a piece that this node already has.
  std::optional<std::vector<Frame>> FindNearby(Job& job, Pass& pass, const Entry& entry,
                                               std::optional<uint64_t> held, const Pace& pace);
  // For a piece that no node has. The rescue copy is trusted only if it has the trainer's fingerprint.
  absl::Status Rescue(Job& job, Pass& pass, size_t index);
  std::vector<Fetching> ListFetches(const std::vector<size_t>& pieces, bool whole) const;
  // Fetches by way of the depot, and leaves in `fetches` what did not come.
  absl::Status Share(Job& job, Pass& pass, std::vector<Fetching>& fetches);
  absl::Status Fetch(Job& job, Pass& pass, Fetching& fetch, Pace* pace);
  absl::Status Write(Job& job, Pass& pass, size_t index, const std::vector<Frame>& frames);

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
};

}  // namespace weightsync
