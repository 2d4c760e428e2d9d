#pragma once

#include <memory>

#include "agent/sync/auditor.h"
#include "agent/sync/node.h"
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

  pb::Joined Greeting() const;
  Pump& pump() { return *port_.pump; }

  // Sends the client its report or its failure. False if the connection cannot be used again.
  bool Answer(const pb::Call& call);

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

  absl::StatusOr<pb::Report> Publish();
  absl::StatusOr<Published> Fill(const pb::Fill& fill);
  absl::StatusOr<pb::Report> Serve();

  absl::StatusOr<pb::Report> Update(bool fresh);
  absl::Status RunRound(const pb::Round& round, bool first_write, bool fresh, const Wait& wait, Tally& tally);
  absl::Status Replan(const pb::Round& round, const Wait& wait);
  absl::Status Finish(const pb::Finish& finish, const Wait& wait, Tally& tally);
  absl::Status RunHook(pb::Hook::Kind kind, const Wait& wait, pb::Hook hook = {});
  absl::StatusOr<pb::Report> Check(pb::Call::Kind kind);
  // The engine's memory is no longer a version.
  void Doubt();

  absl::StatusOr<pb::Directive> NextDirective();
  void SendProgress();
  void SendDone(const pb::Done& done);
  void Stand(uint64_t version, bool ready);

  const std::shared_ptr<Node> node_;
  const std::shared_ptr<Channel> channel_;
  const pb::Join join_;  // Without its layout.
  const uint64_t id_;
  Port port_;
  Sink sink_;
  Auditor auditor_;
  Queue<bool> stops_;
  uint64_t held_ = 0;
  uint64_t base_as_of_ = 0;  // The last version that it filled under lora.mode Adapter.

  // Of the present call.
  std::shared_ptr<const Spec> spec_;
  std::shared_ptr<Exchange> exchange_;
  bool in_round_ = false;  // A call that fails before its round leaves the engine as it was.
  bool scrambled_in_call_ = false;
};

}  // namespace weightsync
