#pragma once

#include <string>
#include <vector>

#include "agent/checker/comparison.h"

namespace weightsync {

// What a check covered, with no result yet.
pb::CheckReport CoverageReport(const Snapshot& snapshot, const Inventory& inventory);

// "2 tensors differ from `what`:", a line for each of the first few, and what to do about them.
std::string DescribeDifferences(const std::vector<Difference>& differences, const std::string& what);

}  // namespace weightsync
