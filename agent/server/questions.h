// What a client may ask in place of joining. Each ends as a rank's session does, with kCancelled, unless it
// cannot be answered.

#pragma once

#include "agent/sync/node.h"
#include "agent/window/channel.h"

namespace weightsync {

absl::Status AnswerCheck(Channel& channel, Node& node, const pb::CheckRequest& request);
absl::Status AnswerStatus(Channel& channel, Node& node, const pb::StatusRequest& request);

}  // namespace weightsync
