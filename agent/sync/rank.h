#pragma once

#include <memory>

#include "agent/sync/attachment.h"
#include "agent/sync/auditor.h"
#include "agent/sync/node.h"
#include "agent/sync/offloader.h"
#include "agent/window/channel.h"

namespace weightsync {

// A trainer or engine rank that has joined a sync on this node. It carries the rank's calls out as the
// coordinator directs. One thread makes the calls; Abandon and StopServing come from another.
class Rank {
 public:
  // Returns once the coordinator has admitted the rank.
  static absl::StatusOr<std::unique_ptr<Rank>> Join(std::shared_ptr<Node> node,
                                                    std::shared_ptr<Channel> channel, pb::Join join);
  ~Rank();

  const pb::Join& identity() const { return join_; }
  bool short_of_memory() const { return !node_->account().ledger.Refusal(node_->account().sync).empty(); }
  pb::Joined Greeting() const;
  // The version that an engine is known to hold, or zero.
  uint64_t held() const { return held_; }
  Pump& pump() { return *port_.pump; }

  using Observer = absl::FunctionRef<void(const pb::Call&, const absl::StatusOr<pb::Report>&)>;
  // Sends the client its report or its failure, which `observer` sees first. False if the connection cannot
  // be used again.
  bool Answer(const pb::Call& call, Observer observer);

  // Between calls, Prepare is due whenever this says so.
  Lookahead& lookahead() { return lookahead_; }
  void Prepare();

  // Between calls, Expire is due by this time.
  Time expiry() const { return auditor_.expiry(); }
  void Expire() { auditor_.Expire(); }

  // Fails its present call and all later ones.
  void Evict(const absl::Status& cause) { node_->link().Evict(id_, cause); }
  // Raised when its sync ends on this node.
  Interrupt& closing() { return node_->closing(); }
  // The client is gone.
  void Abandon(const absl::Status& cause);
  void StopServing() { stops_.Push(true); }

 private:
  Rank(std::shared_ptr<Node> node, std::shared_ptr<Channel> channel, pb::Join join, Port port);

  bool is_trainer() const { return join_.role() == pb::Join::TRAINER; }
  absl::StatusOr<pb::Report> Run(pb::Call call);
  // Leaves the client with no copy outstanding and, if it can, the engine not scrambled.
  absl::Status Settle(bool timed_out);

  // rank_trainer.cc
  absl::StatusOr<pb::Report> Publish();
  absl::StatusOr<Published> Fill(const pb::Fill& fill);
  absl::StatusOr<pb::Report> Serve();

  // rank_engine.cc
  struct Updating;
  absl::StatusOr<pb::Report> Update(const pb::Call& call);
  absl::Status RunRound(const pb::Round& round, Updating& update, const Wait& wait);
  absl::Status Prove(Updating& update);
  absl::Status Pause(Updating& update, const Wait& wait);
  absl::Status Replan(const pb::Round& round, const Wait& wait);
  absl::Status BeginAudit(const pb::Round& round, Updating& update, const Wait& wait);
  absl::Status Finish(Updating& update, const Wait& wait);
  absl::StatusOr<pb::Report> Conclude(const pb::Outcome& outcome, Updating& update);
  absl::Status RunHook(pb::Hook::Kind kind, const Wait& wait, pb::Hook hook = {});
  // The checker's calls, and offload. `newest` is the coordinator's answer.
  absl::StatusOr<pb::Report> RunAlone(const pb::Call& call, const pb::Outcome& newest);
  // Tells the coordinator that the memory is about to be scrambled, overwritten or given up.
  absl::Status Withdraw(pb::Call::Kind kind, uint64_t secured);
  // The engine's memory is no longer a version.
  void Doubt();

  absl::Status Sample(pb::Hook hook, const Wait& wait, pb::Done& done);
  absl::StatusOr<pb::Directive> NextDirective();
  void SendProgress();
  void SendDone(const pb::Done& done);
  void Stand(uint64_t version, bool ready);

  const std::shared_ptr<Node> node_;
  const std::shared_ptr<Channel> channel_;
  const pb::Join join_;  // Without its layout.
  const uint64_t id_;
  Port port_;
  Attachment attachment_;
  Sink sink_;
  Auditor auditor_;
  Offloader offloader_;
  Lookahead lookahead_;
  Queue<bool> stops_;
  uint64_t held_ = 0;
  bool has_adapter_ = false;  // The last round came with an adapter's configuration.

  // Of the present call.
  std::shared_ptr<const Spec> spec_;
  std::shared_ptr<Exchange> exchange_;
  bool in_round_ = false;  // A call that fails before its round leaves the engine as it was.
  bool scrambled_in_call_ = false;
};

}  // namespace weightsync
