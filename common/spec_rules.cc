#include "common/spec.h"
#include "common/status.h"

namespace weightsync {
namespace {

struct Rule {
  bool (*broken)(const Spec&);
  const char* message;
};

constexpr Rule kRules[] = {
    {[](const Spec& s) { return s.backend == Spec::Backend::kVerl && s.expert_parallel > 1; },
     "spec.trainer.expertParallel: verl is supported with FSDP2 only, and expert parallelism needs "
     "backend: miles"},
    {[](const Spec& s) {
       return s.backend == Spec::Backend::kVerl && !s.strategy.empty() && s.strategy != "fsdp2";
     },
     "spec.trainer.strategy: verl is supported with FSDP2 only; set strategy: fsdp2"},
    {[](const Spec& s) { return s.backend == Spec::Backend::kTrl && s.strategy == "megatron"; },
     "spec.trainer.strategy: trl has no Megatron trainer; set strategy: ddp, fsdp1, fsdp2 or zero3"},
    {[](const Spec& s) { return s.detector == Spec::Detector::kAdamW && s.mode == Spec::Mode::kFull; },
     "spec.transfer.detector: AdamW finds deltas, so it needs mode: Delta"},
    {[](const Spec& s) { return s.detector == Spec::Detector::kAdamW && s.verify_every != 1; },
     "spec.checker.verifyEvery: only verification catches a change that the AdamW detector missed; set "
     "verifyEvery: 1"},
    {[](const Spec& s) { return s.scope == Spec::Scope::kAdapter && s.lora != Spec::Lora::kAdapter; },
     "spec.checker.scope: Adapter needs spec.lora.mode: Adapter"},
};

}  // namespace

absl::Status CheckRules(const Spec& spec) {
  for (const Rule& rule : kRules) {
    if (rule.broken(spec)) return SpecError(rule.message, ".");
  }
  return absl::OkStatus();
}

}  // namespace weightsync
