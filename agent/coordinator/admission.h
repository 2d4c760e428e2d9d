#pragma once

#include <string>

#include "absl/status/status.h"
#include "common/spec.h"
#include "window.pb.h"

namespace weightsync::coordinator {

// Fills in the group and the replica's name, where the client may leave them out.
void CompleteJoin(const Spec& spec, pb::Join& join);

// Whether a completed join agrees with the spec and the limits. Fails with a SpecError.
absl::Status CheckJoin(const Spec& spec, const pb::Join& join);

// How long a check waits for its audits.
Duration CheckPatience(const pb::CheckRequest& request, const Spec& spec);

// "trainer rank 1", or "rank 1 of replica "group/name"".
std::string RankName(const pb::Join& join);

}  // namespace weightsync::coordinator
