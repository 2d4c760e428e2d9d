#include "common/spec.h"

#include <set>

#include "common/json.h"
#include "common/protocol.h"
#include "common/spec_field.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync {
namespace {

// The fields, defaults and bounds here are those of crds/, and tests/cluster/test_crd.py holds them equal.
constexpr size_t kMaxSpecBytes = 1 << 20;
constexpr size_t kMaxGroups = 64;
constexpr size_t kMaxGlobs = 4096;

void ReadGlobs(const SpecField& list, std::vector<std::string>& globs) {
  for (const SpecField& item : list.Items(kMaxGlobs)) {
    item.Read(globs.emplace_back());
    if (globs.back().size() > kMaxTensorName) {
      item.Fail(absl::StrCat("must have at most ", kMaxTensorName, " bytes."));
    }
  }
}

void ReadTrainer(const SpecField& trainer, Spec& spec) {
  trainer.Object({"selector", "backend", "strategy", "expertParallel"});
  trainer["selector"].Read(spec.trainer_selector);
  trainer["backend"].ReadEnum(spec.backend, {"torch", "trl", "verl", "miles", "areal"});
  if (trainer["strategy"].Choice({"ddp", "fsdp1", "fsdp2", "zero3", "megatron"}))
    trainer["strategy"].Read(spec.strategy);
  trainer["expertParallel"].Read(spec.expert_parallel, 1);
}

void ReadRollouts(const SpecField& rollouts, Spec& spec) {
  if (!rollouts.present()) return;
  spec.groups.clear();
  std::set<std::string> names;
  for (const SpecField& item : rollouts.Items(kMaxGroups)) {
    Spec::Group& group = spec.groups.emplace_back();
    item.Object({"name", "selector", "minReplicas", "staleAfter", "keepBase"});
    item["name"].Read(group.name);
    if (group.name.empty() || group.name.size() > kMaxName) {
      item["name"].Fail(absl::StrCat("must have 1 to ", kMaxName, " bytes."));
    }
    if (!names.insert(group.name).second) item["name"].Fail("repeats " + Quoted(group.name) + ".");
    item["selector"].Read(group.selector);
    item["minReplicas"].Read(group.min_replicas, 0);
    item["staleAfter"].Read(group.stale_after, absl::ZeroDuration());
    item["keepBase"].ReadEnum(group.keep_base, {"Auto", "Always", "Never"});
  }
  if (spec.groups.empty()) rollouts.Fail("needs at least one group.");
}

void ReadTransfer(const SpecField& transfer, Spec& spec) {
  transfer.Object({"mode", "detector", "fullEvery", "transport", "timeout", "exclude"});
  transfer["mode"].ReadEnum(spec.mode, {"Delta", "Full"});
  transfer["detector"].ReadEnum(spec.detector, {"Snapshot", "AdamW"});
  transfer["fullEvery"].Read(spec.full_every, 0);
  transfer["transport"].ReadEnum(spec.transport, {"Auto", "NCCL", "Host", "RDMA"});
  transfer["timeout"].Read(spec.timeout, absl::Milliseconds(100));
  ReadGlobs(transfer["exclude"], spec.exclude);
}

void ReadChecker(const SpecField& checker, Spec& spec) {
  checker.Object({"verifyEvery", "audit", "auditEvery", "scope", "skip", "onFailure", "keepFailedSnapshot",
                  "rejectNonFinite"});
  checker["verifyEvery"].Read(spec.verify_every, 0);
  checker["audit"].ReadEnum(spec.audit, {"Never", "Startup", "Periodic"});
  checker["auditEvery"].Read(spec.audit_every, 1);
  checker["scope"].ReadEnum(spec.scope, {"Auto", "All", "Adapter"});
  ReadGlobs(checker["skip"], spec.skip);
  checker["onFailure"].ReadEnum(spec.on_failure, {"Repair", "Halt"});
  checker["keepFailedSnapshot"].Read(spec.keep_failed_snapshot, absl::ZeroDuration());
  if (const SpecField reject = checker["rejectNonFinite"]; reject.present())
    reject.Read(spec.reject_non_finite.emplace());
}

}  // namespace

absl::StatusOr<Spec> ParseSpec(const std::string& text) {
  Spec spec;
  RETURN_IF_ERROR(ReadSpec(text, spec));
  return spec;
}

absl::Status ReadSpec(const std::string& text, Spec& spec) {
  const absl::StatusOr<nlohmann::json> json = ParseJson(text, "spec", kMaxSpecBytes);
  if (!json.ok()) return json.status();
  absl::Status status;
  const SpecField root(&*json, "spec", status);
  root.Object({"trainer", "rollouts", "transfer", "lora", "checker", "hostMemory"});
  ReadTrainer(root["trainer"], spec);
  ReadRollouts(root["rollouts"], spec);
  ReadTransfer(root["transfer"], spec);
  root["lora"].Object({"mode"})["mode"].ReadEnum(spec.lora, {"None", "Adapter", "Merged"});
  ReadChecker(root["checker"], spec);
  root["hostMemory"].Object({"limit"})["limit"].ReadQuantity(spec.memory_limit);
  RETURN_IF_ERROR(status);
  return CheckRules(spec);
}

}  // namespace weightsync
