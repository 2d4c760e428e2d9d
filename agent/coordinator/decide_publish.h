#pragma once

#include <set>
#include <vector>

#include "common/spec.h"
#include "peer.pb.h"

namespace weightsync::coordinator {

// All that the way of publishing a version depends on, beside the spec.
struct PublishFacts {
  struct Replica {
    std::set<uint64_t> nodes;
    bool waiting = false;  // It is inside update, and will start on this version as soon as it is committed.
    bool behind = false;   // It may lack the last commit's last_full_version.
    bool audited = false;  // It is to be scrambled at this version.
  };
  enum class LastCommit {
    kNone,
    kOutdated,  // The trainer's layout or its frozen weights have changed since.
    kAlike,
  };

  std::vector<Replica> replicas;  // The live ones.
  LastCommit last_commit = LastCommit::kNone;
  int64_t deltas_in_a_row = 0;
  // The trainer's nodes, if all its ranks are on GPUs and are going to serve.
  std::set<uint64_t> serving_gpu_nodes;
  bool relayed = false;  // Two nodes need the same pieces.
};

// Pure. The coordinator calls it for each version, and `weightsync plan` for those that it forecasts.
pb::PublishPlan DecidePublish(const Spec& spec, const PublishFacts& facts);

}  // namespace weightsync::coordinator
