#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/clock.h"
#include "common/selector.h"

namespace weightsync {

// The .spec of a WeightSync resource, with its defaults. An absent selector matches no pod.
struct Spec {
  enum class Backend { kTorch, kTrl, kVerl, kMiles, kAreal };
  enum class KeepBase { kAuto, kAlways, kNever };
  enum class Mode { kDelta, kFull };
  enum class Detector { kSnapshot, kAdamW };
  enum class Transport { kAuto, kNccl, kHost, kRdma };
  enum class Lora { kNone, kAdapter, kMerged };
  enum class Audit { kNever, kStartup, kPeriodic };
  enum class Scope { kAuto, kAll, kAdapter };
  enum class OnFailure { kRepair, kHalt };

  struct Group {
    std::string name = "default";
    std::optional<Selector> selector;
    int64_t min_replicas = 1;
    Duration stale_after = std::chrono::seconds(10);
    KeepBase keep_base = KeepBase::kAuto;
  };

  std::optional<Selector> trainer_selector;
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
  std::optional<bool> reject_non_finite;  // Unset spares the tensors that begin with infinities.

  std::optional<int64_t> memory_limit;

  // A group that the spec no longer has keeps nothing.
  KeepBase KeepBaseOf(const std::string& group) const {
    const auto found = std::ranges::find(groups, group, &Group::name);
    return found == groups.end() ? KeepBase::kNever : found->keep_base;
  }
  bool audits_adapter_only() const { return lora == Lora::kAdapter && scope != Scope::kAll; }
};

// Reads any part of a spec from JSON and applies CheckRules. Fails with a SpecError that names the field.
absl::StatusOr<Spec> ParseSpec(const std::string& text);

// The same, but `spec` is given every field that could be read even when another could not.
absl::Status ReadSpec(const std::string& text, Spec& spec);

// Refuses the combinations that can never work.
absl::Status CheckRules(const Spec& spec);

// A Kubernetes quantity of bytes, such as "64Gi" or "1.5G".
absl::StatusOr<int64_t> ParseQuantity(const std::string& text);

}  // namespace weightsync
