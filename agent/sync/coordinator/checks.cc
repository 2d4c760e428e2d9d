#include "agent/sync/coordinator/checks.h"

namespace weightsync {

void Checks::Record(const std::string& replica, uint64_t version, pb::LastCheck::Result result,
                    const std::string& message) {
  repairs_ += result == pb::LastCheck::REPAIRED ? 1 : 0;
  if (last_ && result == pb::LastCheck::PASSED && version <= last_->version() &&
      (last_->result() != pb::LastCheck::FAILED || last_->replica() != replica)) {
    return;
  }
  pb::LastCheck& check = last_.emplace();
  check.set_version(version);
  check.set_result(result);
  check.set_replica(replica);
  check.set_message(message);
  at_.reset();
}

}  // namespace weightsync
