#pragma once

#include <string>
#include <vector>

#include "agent/coordinator/rank_group.h"
#include "control.pb.h"

namespace weightsync::coordinator {

// What each glob of spec.transfer.exclude matches on one side of a sync, for the status.
class Exclusions {
 public:
  // One for each glob. It reads the layouts of the complete groups, and only when they or the globs have
  // changed. While there is none, the last answer stands.
  const std::vector<pb::Matches>& Match(const std::vector<std::string>& globs,
                                        const std::vector<const RankGroup*>& groups);

 private:
  std::vector<std::string> globs_;
  std::vector<uint64_t> layouts_;
  std::vector<pb::Matches> matches_;
};

}  // namespace weightsync::coordinator
