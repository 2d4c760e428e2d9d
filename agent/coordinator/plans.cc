#include "agent/coordinator/plans.h"

#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::coordinator {
namespace {

// Adds to the size of each trainer node's plan, unless one would pass the limit. The error is a clause.
absl::Status AddLoad(const RankGroup& trainer, const plan::Load& load,
                     std::map<ConnectionId, int64_t>& sizes) {
  std::map<ConnectionId, int64_t> sums = sizes;
  for (const auto& [rank, member] : trainer.members()) sums[member.connection] += load.bytes(rank);
  for (const auto& [rank, member] : trainer.members()) {
    if (sums[member.connection] <= kMaxMessageBytes) continue;
    return LayoutError("the plan for the trainer's node at ", member.node, " would take ",
                       HumanBytes(sums[member.connection]), ", and the limit is ",
                       HumanBytes(kMaxMessageBytes), ".");
  }
  sizes = std::move(sums);
  return absl::OkStatus();
}

int64_t CountQuantizedShards(const plan::ReplicaPlan& plan) {
  int64_t shards = 0;
  for (const plan::QuantizedWeight& weight : plan.counterparts.quantized()) {
    for (const plan::CanonicalTensor& output : weight.outputs) shards += std::ssize(output.holders);
  }
  return shards;
}

}  // namespace

absl::StatusOr<const plan::ReplicaPlan*> Plans::For(const RankGroup& replica) {
  if (!trainer_.ok()) return trainer_.status();
  const uint64_t layout = replica.layout_hash();
  if (!replicas_.contains(layout)) {
    Entry added{plan::PlanReplica(*trainer_, replica.layouts()), ++arrivals_};
    if (added.plan.ok()) added.quantized_shards = CountQuantizedShards(*added.plan);
    replicas_.emplace(layout, std::move(added));
  }
  const Entry& entry = replicas_.at(layout);
  if (!entry.plan.ok()) return LayoutError(replica.name(), " ", entry.plan.status().message());
  if (!entry.crowding.ok()) {
    return LayoutError(
        "with the layout of ", replica.name(), ", ", entry.crowding.message(),
        " Use fewer layouts, cut tensors as the trainer does, or give the trainer more nodes.");
  }
  return &*entry.plan;
}

int64_t Plans::QuantizedShards() const {
  int64_t shards = 0;
  for (const auto& [layout, entry] : replicas_) shards += entry.quantized_shards;
  return shards;
}

void Plans::TakeSamples(const RankGroup& trainer, const std::vector<plan::OutputSalts>& outputs) {
  samples_ = std::make_unique<plan::TrainerSamples>(*trainer_, trainer.layouts(), outputs,
                                                    trainer.answers(&pb::Done::samples));
  wants_samples_ = false;
}

void Plans::KeepOnly(std::map<std::string, std::set<uint64_t>> layouts, const std::set<uint64_t>& refused) {
  layouts.merge(kept_);
  kept_ = std::move(layouts);
  std::erase_if(replicas_, [&](const auto& plan) {
    return !refused.contains(plan.first) &&
           std::ranges::none_of(kept_, [&](const auto& group) { return group.second.contains(plan.first); });
  });
}

absl::StatusOr<std::map<uint64_t, const plan::ReplicaPlan*>> Plans::Serve(const RankGroup& trainer) {
  std::map<uint64_t, uint64_t> by_arrival;
  for (const auto& [layout, entry] : replicas_) {
    if (entry.plan.ok()) by_arrival[entry.arrival] = layout;
  }
  std::map<uint64_t, const plan::ReplicaPlan*> served;
  std::map<ConnectionId, int64_t> sizes;
  for (const auto& [arrival, layout] : by_arrival) {
    Entry& entry = replicas_.at(layout);
    entry.crowding = AddLoad(trainer, entry.plan->load, sizes);
    if (entry.crowding.ok()) served[layout] = &*entry.plan;
  }
  if (!served.empty()) return served;
  if (!own_load_) own_load_ = plan::Load::OfOwnBlocks(*trainer_);
  if (const absl::Status own = AddLoad(trainer, *own_load_, sizes); !own.ok())
    return LayoutError(own.message(), " Give the trainer more nodes, or register fewer and larger shards.");
  return served;
}

}  // namespace weightsync::coordinator
