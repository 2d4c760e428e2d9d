#pragma once

#include <string>
#include <vector>

#include "agent/sync/coordinator/team.h"
#include "control.pb.h"

namespace weightsync {

// What each glob of spec.transfer.exclude matches on one side of a sync, for the status.
class Exclusions {
 public:
  // One for each glob. It reads the layouts of the complete teams, and only when they or the globs have
  // changed. While there is none, the last answer stands.
  const std::vector<pb::Matches>& Match(const std::vector<std::string>& globs,
                                        const std::vector<const Team*>& teams);

 private:
  std::vector<std::string> globs_;
  std::vector<uint64_t> layouts_;
  std::vector<pb::Matches> matches_;
};

}  // namespace weightsync
