#include "agent/coordinator/decide_publish.h"

#include <algorithm>

namespace weightsync::coordinator {
namespace {

using Plan = pb::PublishPlan;
using ReplicaFacts = PublishFacts::Replica;

// Reading live holds no model on the trainer's nodes, but the trainer stands still for it. So it is for
// replicas that are waiting, and that would not have shared a node's copy.
Plan::Keep KeepFor(const std::vector<ReplicaFacts>& replicas) {
  std::set<uint64_t> nodes;
  for (const ReplicaFacts& replica : replicas) {
    if (!replica.waiting) return Plan::BUFFER;
    for (const uint64_t node : replica.nodes) {
      if (!nodes.insert(node).second) return Plan::BUFFER;
    }
  }
  return replicas.empty() ? Plan::UNNEEDED : Plan::LIVE;
}

// A trainer on GPUs that serves next gives its own nodes' engines a version from GPU to GPU, sooner than they
// could take it from a buffer. Other nodes fetch theirs while their engines generate.
bool ServesOnDevice(const PublishFacts& facts) {
  return !facts.replicas.empty() && std::ranges::all_of(facts.replicas, [&](const ReplicaFacts& replica) {
    return std::ranges::includes(facts.serving_gpu_nodes, replica.nodes);
  });
}

Plan::Changes ChangesFor(const Spec& spec, const PublishFacts& facts) {
  if (spec.mode == Spec::Mode::kFull) return Plan::NONE;
  if (spec.full_every > 0 && facts.deltas_in_a_row >= spec.full_every) return Plan::RESEND;
  if (spec.detector == Spec::Detector::kSnapshot) return Plan::SNAPSHOT;
  return facts.last_commit == PublishFacts::LastCommit::kNone ? Plan::NONE : Plan::ADAMW;
}

}  // namespace

pb::PublishPlan DecidePublish(const Spec& spec, const PublishFacts& facts) {
  Plan plan;
  plan.set_changes(ChangesFor(spec, facts));
  plan.set_starts_over(facts.last_commit != PublishFacts::LastCommit::kAlike ||
                       (spec.detector == Spec::Detector::kAdamW && plan.changes() != Plan::ADAMW));
  plan.set_lora(spec.lora == Spec::Lora::kAdapter  ? pb::Hook::Prepare::ADAPTER
                : spec.lora == Spec::Lora::kMerged ? pb::Hook::Prepare::MERGED
                                                   : pb::Hook::Prepare::NONE);
  plan.set_screening(!spec.reject_non_finite   ? Plan::SCREEN_NEW
                     : *spec.reject_non_finite ? Plan::SCREEN_ALL
                                               : Plan::SCREEN_NOTHING);
  const auto keep_for_those_in_need = [&](bool audit_scrambles_it) {
    std::vector<ReplicaFacts> in_need = facts.replicas;
    std::erase_if(in_need, [&](const ReplicaFacts& replica) {
      return !plan.starts_over() && !replica.behind && !(replica.audited && audit_scrambles_it);
    });
    const Plan::Keep keep = KeepFor(in_need);
    if (keep == Plan::LIVE) plan.set_awaited(Plan::THOSE_IN_NEED);
    return keep;
  };
  if (spec.lora == Spec::Lora::kAdapter)
    plan.set_keep_frozen(keep_for_those_in_need(!spec.audits_adapter_only()));

  if (spec.mode == Spec::Mode::kDelta && spec.detector == Spec::Detector::kSnapshot) {
    plan.set_keep(Plan::STORE);
  } else if (plan.changes() == Plan::ADAMW) {
    plan.set_keep(keep_for_those_in_need(true));
  } else if (KeepFor(facts.replicas) == Plan::LIVE ||
             (spec.mode == Spec::Mode::kFull && ServesOnDevice(facts))) {
    plan.set_keep(Plan::LIVE);
    plan.set_awaited(Plan::EVERYBODY);
    // What comes from a relay is judged by fingerprints that the trainer's node has given beforehand.
    if (spec.lora != Spec::Lora::kAdapter && plan.screening() == Plan::SCREEN_NOTHING && !facts.relayed)
      plan.set_fingerprinting(Plan::WHEN_FETCHED);
  } else {
    plan.set_keep(Plan::BUFFER);
  }
  return plan;
}

}  // namespace weightsync::coordinator
