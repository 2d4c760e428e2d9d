#pragma once

#include "agent/publish/publication.h"

namespace weightsync::publish {

// Finds what has changed in one rank's blocks. It records every piece's and block's fingerprint in the
// manifests, adds the deltas that it makes to the node's, and fills whatever memory the blocks have. Used
// from one thread, for one publish.
class Detector {
 public:
  virtual ~Detector() = default;
  virtual absl::Status Add(const StoredBlock& block) = 0;
  virtual absl::Status Finish() = 0;
};

}  // namespace weightsync::publish
