#pragma once

#include <vector>

#include "agent/plan/piece.h"
#include "agent/store/frame_log.h"
#include "agent/window/pump.h"

namespace weightsync::update {

// Lays some of a sparse frame's changes at `to`, as a list has them.
absl::Status LayPatch(const Frame& frame, int64_t first, int64_t count, std::byte* to);

// Adds the steps that write a checked route to a region, in slots of `slot_bytes`. `check` names the region.
// If it has keys, they and its use go to the last write, so that the rank makes one pass for both.
absl::Status AddWrites(Pass& pass, std::vector<Frame> route, Step&& check, int64_t slot_bytes);

}  // namespace weightsync::update
