#pragma once

#include <optional>
#include <vector>

#include "agent/plan/piece.h"
#include "agent/store/frame_log.h"
#include "agent/window/pump.h"

namespace weightsync {

// Whether the frames are this piece's, and lead without a gap from `held` to `target`.
absl::Status CheckRoute(const std::vector<Frame>& frames, const Piece& piece, int width,
                        std::optional<uint64_t> held, uint64_t target);

// Adds the steps that write a frame of a checked route to `region`, in slots of `slot_bytes`.
absl::Status AddWrite(Pass& pass, const Frame& frame, const Region& region, int64_t slot_bytes);

}  // namespace weightsync
