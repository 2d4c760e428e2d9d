#pragma once

// A digest lets any agent prove that an engine still holds a version, with no plan and no source.

#include <optional>
#include <vector>

#include "agent/window/rank_memory.h"

namespace weightsync::update {

// All but the version, the step and the sum. `salts` has, for each shard that the plan writes, the salt of
// the trainer's tensor that it comes from.
pb::RankDigest BlankDigest(const RankMemory& memory, const std::vector<std::optional<uint64_t>>& salts);

// Reads the rank back. The digest is a client's word, and a false one only fails to match.
absl::StatusOr<bool> MatchesDigest(const RankMemory& memory, const pb::RankDigest& digest, const Wait& wait);

}  // namespace weightsync::update
