#pragma once

#include <memory>

#include "agent/node/gpu_attachment.h"
#include "agent/publish/trainer_rank.h"
#include "agent/update/engine_rank.h"
#include "agent/window/channel.h"

namespace weightsync::node {

// A client that has joined a sync on this node. It connects each call of the client's with the coordinator,
// has the TrainerRank or the EngineRank carry it out, and reports. One thread makes the calls; Abandon and
// StopServing come from another.
class Rank {
 public:
  // Returns once the coordinator has admitted the rank.
  static absl::StatusOr<std::unique_ptr<Rank>> Join(std::shared_ptr<Node> node,
                                                    std::shared_ptr<window::Channel> channel, pb::Join join);
  ~Rank();

  const pb::Join& identity() const { return join_; }
  bool short_of_memory() const { return !node_->account().ledger.Refusal(node_->account().sync).empty(); }
  pb::Joined Greeting() const;
  // The version that an engine is known to hold, or zero.
  uint64_t held() const { return engine_ ? engine_->held() : 0; }
  window::Pump& pump() { return *memory_.pump; }

  using Observer = absl::FunctionRef<void(const pb::Call&, const absl::StatusOr<pb::Report>&)>;
  // Sends the client its report or failure, which `observer` sees first. False if the connection is spent.
  bool Answer(pb::Call request, Observer observer);

  // Between calls, Prepare is due whenever this says so.
  update::Lookahead& lookahead() { return lookahead_; }
  void Prepare();

  // Between calls, Expire is due by this time.
  Time expiry() { return engine_ ? engine_->auditor().expiry() : Time::max(); }
  void Expire() {
    if (engine_) engine_->auditor().Expire();
  }

  // Fails its present call and all later ones.
  void Evict(const absl::Status& cause) { node_->coordinator().Evict(id_, cause); }
  // Raised when its sync ends on this node.
  Interrupt& closing() { return node_->closing(); }
  // The client is gone.
  void Abandon(const absl::Status& cause);
  void StopServing() { stops_.Push(true); }

 private:
  class Call;

  Rank(std::shared_ptr<Node> node, std::shared_ptr<window::Channel> channel, pb::Join join,
       RankMemory memory);

  absl::StatusOr<pb::Report> Run(pb::Call& request, Call& call);
  // Adds what the agent knows to what the role has reported.
  void Complete(const pb::Call& request, Call& call, pb::Report& report);
  // Leaves the client with no copy outstanding and, if it can, the engine not scrambled.
  absl::Status Settle(const Spec& spec, bool timed_out);
  void ShowVersion(uint64_t version, bool ready);

  const std::shared_ptr<Node> node_;
  const std::shared_ptr<window::Channel> channel_;
  const pb::Join join_;  // Without its layout.
  const uint64_t id_ = RandomId();
  RankMemory memory_;
  GpuAttachment attachment_{*node_, id_, memory_};
  // It has one of the two.
  std::optional<publish::TrainerRank> trainer_;
  std::optional<update::EngineRank> engine_;
  update::Lookahead lookahead_;
  Queue<bool> stops_;
};

}  // namespace weightsync::node
