#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "common/spec.h"
#include "control.pb.h"

namespace weightsync::server {

absl::Status CheckSyncName(const std::string& name);

// The result of applying a requested configuration to the present one.
struct Resolved {
  // Complete, whether or not the request was a merge.
  pb::Configuration configuration;
  // What each sync is to run on: its spec or, if that is refused, the last one that was not.
  std::map<std::string, Spec> specs;
  std::map<std::string, std::string> refusals;
};

// One user's spec must not hold up the others', so a spec that cannot be carried out is not an error here.
absl::StatusOr<Resolved> Resolve(const pb::Configuration& present, const pb::Configuration& request);

}  // namespace weightsync::server
