#include "agent/coordinator/topology.h"

#include <algorithm>

#include "agent/plan/piece_list.h"

namespace weightsync::coordinator {
namespace {

// The second is for when the first fails. After that come the trainer's nodes.
constexpr size_t kRelaysOffered = 2;
constexpr int kHoldersOffered = 3;

int64_t SetAsideFor(const Member& member, const plan::ReplicaPlan& plan, const Spec& spec) {
  int64_t bytes = plan.loader.batch_bytes;
  if (member.following) return bytes;
  bytes += plan.pieces[member.rank] * (plan::kTableBytesPerListedPiece + plan::kTableBytesPerRankPiece);
  if (spec.audit != Spec::Audit::kStartup) return bytes;
  for (const Shard& shard : member.layout->shards) {
    if (shard.alternate()) continue;
    if (!spec.audits_adapter_only() || shard.Is(pb::Shard::ADAPTER)) bytes += shard.bytes();
  }
  return bytes;
}

void PushNearest(const std::string& address, std::vector<std::string>& nearest) {
  nearest.insert(nearest.begin(), address);
  nearest.resize(std::min(nearest.size(), kRelaysOffered));
}

}  // namespace

void Topology::Rebuild(const Replicas& replicas, const SyncState& sync) {
  const std::map<ConnectionId, Node> before = std::exchange(nodes_, {});
  for (const auto& [key, replica] : replicas) {
    const Spec::KeepBase keep = sync.spec.KeepBaseOf(replica.group());
    const bool planned = sync.plans() != nullptr && replica.ranks().complete();
    const plan::ReplicaPlan* plan = planned ? sync.plans()->For(replica.ranks()).value_or(nullptr) : nullptr;
    for (const auto& [rank, member] : replica.ranks().members()) {
      const auto [node, added] = nodes_.try_emplace(member.connection, Node{member.node});
      if (added && !before.contains(member.connection)) order_.push_back(member.connection);
      const bool needs_copy = member.has_offloaded || (plan != nullptr && plan->loader.batch_bytes > 0);
      const bool keeps_copy =
          keep == Spec::KeepBase::kAlways || (keep == Spec::KeepBase::kAuto && needs_copy);
      LaneNode& place = node->second.lanes[member.layout->hash];
      place.keeps_copy |= keeps_copy;
      place.subscribed |= member.following && (!member.offloaded || keeps_copy);
      if (plan != nullptr) node->second.set_aside_bytes += SetAsideFor(member, *plan, sync.spec);
    }
  }
  std::erase_if(order_, [&](ConnectionId node) { return !nodes_.contains(node); });
  std::map<uint64_t, std::vector<Node*>> lanes;
  for (const ConnectionId node : order_) {
    for (const auto& [lane, place] : nodes_[node].lanes) lanes[lane].push_back(&nodes_[node]);
  }
  relayed_ = std::ranges::any_of(lanes, [](const auto& lane) { return lane.second.size() > 1; });
  for (const auto& [lane, nodes] : lanes) Chain(lane, nodes);
}

void Topology::Chain(uint64_t lane, const std::vector<Node*>& nodes) {
  if (nodes.size() == 1) return;
  // Those with a host copy go first. The others have only fingerprints and deltas.
  std::vector<Node*> holders = nodes;
  std::erase_if(holders, [&](Node* node) { return !node->lanes[lane].subscribed; });
  std::stable_partition(holders.begin(), holders.end(),
                        [&](Node* node) { return node->lanes[lane].keeps_copy; });
  std::vector<std::string> upstream;
  std::vector<std::string> subscribed;
  for (Node* node : nodes) {
    pb::Chain& chain = node->chains.emplace_back();
    chain.set_lane(lane);
    chain.mutable_upstream()->Add(upstream.begin(), upstream.end());
    chain.mutable_subscribed()->Add(subscribed.begin(), subscribed.end());
    chain.set_has_downstream(node != nodes.back());
    for (size_t i = 0; i < holders.size() && chain.holders_size() < kHoldersOffered; ++i) {
      if (holders[i] != node) chain.add_holders(holders[i]->address);
    }
    PushNearest(node->address, upstream);
    if (node->lanes[lane].subscribed) PushNearest(node->address, subscribed);
  }
}

void Topology::Describe(ConnectionId node, pb::Retain& retain) const {
  const auto found = nodes_.find(node);
  if (found == nodes_.end()) return;
  retain.mutable_chains()->Add(found->second.chains.begin(), found->second.chains.end());
  retain.set_set_aside_bytes(found->second.set_aside_bytes);
}

}  // namespace weightsync::coordinator
