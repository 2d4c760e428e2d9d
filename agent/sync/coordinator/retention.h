#pragma once

#include <algorithm>

#include "peer.pb.h"

namespace weightsync {

// Whether some replica is taking `version`, or has yet to. Nodes keep what they relay of it for that long.
inline bool IsInDemand(const pb::Retain& retain, uint64_t version) {
  return std::ranges::find(retain.pinned(), version) != retain.pinned().end() ||
         (version == retain.committed() && !retain.delivered());
}

}  // namespace weightsync
