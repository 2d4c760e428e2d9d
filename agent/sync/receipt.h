// A receipt lets any agent prove that an engine still holds a version, with no plan and no source.
#pragma once

#include <vector>

#include "agent/sync/port.h"

namespace weightsync {

// Some of a shard, and the salt of the trainer's tensor that it comes from.
struct Salted {
  uint32_t shard;
  uint64_t salt;
};

// All but the version, the step and the sum, for a plan that writes those shards.
pb::Receipt BlankReceipt(const Port& port, const std::vector<Salted>& written);

// Reads the rank back. The receipt is a client's word, and a false one only fails to match.
absl::StatusOr<bool> Honours(const Port& port, const pb::Receipt& receipt, const Wait& wait);

}  // namespace weightsync
