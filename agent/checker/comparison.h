#pragma once

#include <vector>

#include "agent/checker/snapshot.h"
#include "agent/kernels/kernels.h"

namespace weightsync {

struct Difference {
  const Subject* subject;  // In the snapshot.
  pb::Mismatch mismatch;   // Without its rank.
};

// Reads the engine, and compares its bits with the snapshot's. Differences whose cause is known come first.
absl::StatusOr<std::vector<Difference>> Compare(const Snapshot& snapshot, const Inventory& now,
                                                const HostKernels& kernels, const std::shared_ptr<Pump>& pump,
                                                const Wait& wait);

}  // namespace weightsync
