#include <iostream>
#include <nlohmann/json.hpp>

#include "agent/plan/traffic.h"
#include "agent/server/commands.h"
#include "agent/window/window.h"
#include "common/protocol.h"
#include "common/spec.h"
#include "common/status.h"
#include "common/thread_pool.h"

namespace weightsync {
namespace {

constexpr int64_t kShardsAtOnce = 1 << 16;

Split SplitOf(const nlohmann::json& json) { return {json.at(0), json.at(1), json.at(2), json.at(3)}; }

absl::StatusOr<nlohmann::json> AddUp(const nlohmann::json& request, const nlohmann::json& tensors,
                                     const Spec& spec) {
  Traffic traffic(request.at("trainer_ranks"), request.at("ranks_per_node"), request.at("engine_ranks"));
  std::vector<SplitTensor> batch;
  int64_t shards = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const nlohmann::json& tensor = tensors[i];
    if (!MatchesAny(spec.exclude, tensor.at("name"))) {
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
    shards = 0;
  }
  nlohmann::json flows = nlohmann::json::array();
  for (const std::vector<Traffic::Flow>& of_rank : traffic.flows()) {
    nlohmann::json& row = flows.emplace_back();
    for (const auto& [bytes, elements, pieces] : of_rank) row.push_back({bytes, elements, pieces});
  }
  return nlohmann::json{{"held", traffic.held()}, {"flows", flows}};
}

}  // namespace

absl::Status DryRun() {
  const nlohmann::json request = nlohmann::json::parse(std::cin);
  const absl::StatusOr<Spec> spec = ParseSpec(request.at("spec").dump());
  if (!spec.ok()) return spec.status();
  for (const char* size : {"trainer_ranks", "ranks_per_node", "engine_ranks"}) {
    if (request.at(size) < 1 || request.at(size) > kMaxWorldSize)
      return SpecError(size, " must be from 1 to ", kMaxWorldSize, ".");
  }
  nlohmann::json answer = {{"window_bytes", HostWindowBytes(UsableCpus())}};
  if (spec->memory_limit) answer["memory_limit"] = *spec->memory_limit;
  for (const auto& [kind, tensors] : request.at("tensors").items()) {
    absl::StatusOr<nlohmann::json> sums = AddUp(request, tensors, *spec);
    if (!sums.ok()) return sums.status();
    answer[kind] = *std::move(sums);
  }
  std::cout << answer << std::endl;
  return absl::OkStatus();
}

}  // namespace weightsync
