#include <iostream>
#include <nlohmann/json.hpp>

#include "agent/coordinator/coordinator.h"
#include "agent/coordinator/decide_publish.h"
#include "agent/distribute/host_copy.h"
#include "agent/distribute/piece_cache.h"
#include "agent/plan/traffic.h"
#include "agent/publish/trainer_store.h"
#include "agent/server/commands.h"
#include "agent/window/window.h"
#include "common/protocol.h"
#include "common/spec.h"
#include "common/status.h"
#include "common/thread_pool.h"

namespace weightsync::server {
namespace {

constexpr int64_t kShardsAtOnce = 1 << 16;

plan::Split SplitOf(const nlohmann::json& json) { return {json.at(0), json.at(1), json.at(2), json.at(3)}; }

absl::StatusOr<nlohmann::json> AddUp(const nlohmann::json& request, const nlohmann::json& tensors,
                                     const Spec& spec) {
  plan::Traffic traffic(request.at("trainer_ranks"), request.at("ranks_per_node"),
                        request.at("engine_ranks"));
  std::vector<plan::SplitTensor> batch;
  int64_t shards = 0;
  int64_t all_shards = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const nlohmann::json& tensor = tensors[i];
    if (!plan::MatchesAny(spec.exclude, tensor.at("name"))) {
      const std::vector<int64_t> shape = tensor.at("shape");
      batch.push_back({tensor.at("name"),
                       Dims(shape.begin(), shape.end()),
                       {tensor.at("dtype"), tensor.at("width")},
                       SplitOf(tensor.at("trainer")),
                       SplitOf(tensor.at("engine"))});
      shards += batch.back().trainer.ranks + batch.back().engine.ranks;
    }
    if (batch.empty() || (shards < kShardsAtOnce && i + 1 < tensors.size())) continue;
    RETURN_IF_ERROR(traffic.Add(batch));
    std::cout << nlohmann::json{{"planned", batch.size()}} << std::endl;
    batch.clear();
    all_shards += std::exchange(shards, 0);
  }
  nlohmann::json flows = nlohmann::json::array();
  for (const std::vector<plan::Traffic::Flow>& of_rank : traffic.flows()) {
    nlohmann::json& row = flows.emplace_back();
    for (const auto& [bytes, elements, pieces] : of_rank) row.push_back({bytes, elements, pieces});
  }
  return nlohmann::json{
      {"held", traffic.held()}, {"blocks", traffic.blocks()}, {"flows", flows}, {"shards", all_shards}};
}

// For the first version, which no replica holds any of, or for a later one. The replicas fill nodes in order.
nlohmann::json Decide(const nlohmann::json& request, const Spec& spec, bool first) {
  using Facts = coordinator::PublishFacts;
  const bool audited = first ? spec.audit != Spec::Audit::kNever : spec.audit == Spec::Audit::kPeriodic;
  const uint64_t ranks = request.at("engine_ranks");
  const uint64_t per_node = request.at("ranks_per_node");
  Facts facts{.last_commit = first ? Facts::LastCommit::kNone : Facts::LastCommit::kAlike};
  for (uint64_t number = 0; number < request.at("replicas"); ++number) {
    Facts::Replica replica{.waiting = request.at("waiting"), .behind = first, .audited = audited};
    for (uint64_t rank = 0; rank < ranks; ++rank) replica.nodes.insert((number * ranks + rank) / per_node);
    facts.replicas.push_back(std::move(replica));
  }
  const pb::PublishPlan decided = coordinator::DecidePublish(spec, facts);
  return {{"changes", pb::PublishPlan::Changes_Name(decided.changes())},
          {"keep", pb::PublishPlan::Keep_Name(decided.keep())},
          {"keep_frozen", pb::PublishPlan::Keep_Name(decided.keep_frozen())},
          {"audit", !audited                     ? "none"
                    : spec.audits_adapter_only() ? "adapter"
                                                 : "all"}};
}

nlohmann::json Sizes(const Spec& spec) {
  return {{"window", window::HostWindowBytes(UsableCpus())},
          {"relay_window", distribute::RelayWindowBytes(spec.memory_limit.value_or(INT64_MAX))},
          {"buffer", transport::kBufferBytes},
          {"block", store::kTableBytesPerBlock},
          {"source_piece", store::kTableBytesPerSourcePiece},
          {"listed_piece", plan::kTableBytesPerListedPiece},
          {"rank_piece", plan::kTableBytesPerRankPiece},
          {"copied_piece", distribute::kTableBytesPerCopiedPiece},
          {"shard", coordinator::kCoordinatorBytesPerShard}};
}

}  // namespace

absl::Status DryRun() {
  const nlohmann::json request = nlohmann::json::parse(std::cin);
  ASSIGN_OR_RETURN(const Spec spec, ParseSpec(request.at("spec").dump()));
  for (const char* size : {"trainer_ranks", "ranks_per_node", "engine_ranks", "replicas"}) {
    if (request.at(size) < 1 || request.at(size) > kMaxWorldSize)
      return SpecError(size, " must be from 1 to ", kMaxWorldSize, ".");
  }
  nlohmann::json answer = {{"first", Decide(request, spec, /*first=*/true)},
                           {"later", Decide(request, spec, /*first=*/false)},
                           {"sizes", Sizes(spec)},
                           {"delta_share", 1.0 / publish::kDeltaShare}};
  if (spec.memory_limit) answer["memory_limit"] = *spec.memory_limit;
  for (const auto& [kind, tensors] : request.at("tensors").items()) {
    ASSIGN_OR_RETURN(nlohmann::json sums, AddUp(request, tensors, spec));
    answer[kind] = std::move(sums);
  }
  std::cout << answer << std::endl;
  return absl::OkStatus();
}

}  // namespace weightsync::server
