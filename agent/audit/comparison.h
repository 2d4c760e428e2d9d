#pragma once

#include <string>
#include <vector>

#include "agent/audit/snapshot.h"
#include "agent/kernels/kernels.h"

namespace weightsync::audit {

struct Difference {
  const Subject* subject;  // In the snapshot.
  pb::Mismatch mismatch;   // Without its rank.
};

// Reads the engine, and compares its bits with the snapshot's. Differences whose cause is known come first.
absl::StatusOr<std::vector<Difference>> Compare(const Snapshot& snapshot, const Inventory& now,
                                                const HostKernels& kernels,
                                                const std::shared_ptr<window::Pump>& pump, const Wait& wait);

// What a check covered, with no result yet.
pb::CheckReport CoverageReport(const Snapshot& snapshot, const Inventory& inventory);

// "2 tensors differ from `what`:", a line for each of the first few, and what to do about them.
std::string DescribeDifferences(const std::vector<Difference>& differences, const std::string& what);

}  // namespace weightsync::audit
