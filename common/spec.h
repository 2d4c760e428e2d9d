#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/clock.h"

namespace weightsync {

// The .spec of a WeightSync resource, with its defaults. Selectors are checked and not kept: they
// choose pods, and an agent is only ever told about ranks.
struct Spec {
  enum class Backend { kTorch, kTrl, kVerl, kMiles, kAreal };
  enum class KeepBase { kAuto, kAlways, kNever };
  enum class Mode { kDelta, kFull };
  enum class Detector { kSnapshot, kAdamW };
  enum class Transport { kAuto, kNccl, kHost };
  enum class Lora { kNone, kAdapter, kMerged };
  enum class Audit { kNever, kStartup, kPeriodic };
  enum class Scope { kAuto, kAll, kAdapter };
  enum class OnFailure { kRepair, kHalt };

  struct Group {
    std::string name = "default";
    int64_t min_replicas = 1;
    KeepBase keep_base = KeepBase::kAuto;
  };

  Backend backend = Backend::kTorch;
  std::string strategy;  // Empty for any that the backend supports.
  int64_t expert_parallel = 1;

  std::vector<Group> groups = std::vector<Group>(1);

  Mode mode = Mode::kDelta;
  Detector detector = Detector::kSnapshot;
  int64_t full_every = 0;
  Transport transport = Transport::kAuto;
  Duration timeout = std::chrono::minutes(5);
  std::vector<std::string> exclude;

  Lora lora = Lora::kNone;

  int64_t verify_every = 1;
  Audit audit = Audit::kNever;
  int64_t audit_every = 100;
  Scope scope = Scope::kAuto;
  std::vector<std::string> skip;
  OnFailure on_failure = OnFailure::kRepair;
  Duration keep_failed_snapshot = std::chrono::hours(1);

  std::optional<int64_t> memory_limit;
};

// Reads any part of a spec from JSON and applies CheckRules. Fails with a SpecError that names the field.
absl::StatusOr<Spec> ParseSpec(const std::string& text);

// Refuses the combinations that can never work.
absl::Status CheckRules(const Spec& spec);

// Refuses the valid settings that this release cannot carry out, so that none is silently ignored.
absl::Status CheckSupported(const Spec& spec);

// A Kubernetes quantity of bytes, such as "64Gi" or "1.5G".
absl::StatusOr<int64_t> ParseQuantity(const std::string& text);

}  // namespace weightsync
