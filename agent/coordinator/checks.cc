#include "agent/coordinator/checks.h"

namespace weightsync::coordinator {

void Checks::Record(const pb::LastCheck& check) {
  repairs_ += check.result() == pb::LastCheck::REPAIRED ? 1 : 0;
  const std::optional<pb::LastCheck>& last = last_.check;
  if (last && check.result() == pb::LastCheck::PASSED && check.version() <= last->version() &&
      (last->result() != pb::LastCheck::FAILED || last->replica() != check.replica())) {
    return;
  }
  last_ = {check};
}

void Checks::RecordAudit(const pb::LastCheck& check) {
  const std::optional<pb::LastCheck>& last = last_audit_.check;
  if (last && check.version() <= last->version() && check.replica() != last->replica() &&
      check.result() != pb::LastCheck::FAILED &&
      (last->result() == pb::LastCheck::FAILED ||
       (last->result() != pb::LastCheck::PASSED && check.result() == pb::LastCheck::PASSED))) {
    return;
  }
  last_audit_ = {check};
}

void Checks::Advance(Time now) {
  for (Last* last : {&last_, &last_audit_}) last->at = last->at.value_or(now);
}

}  // namespace weightsync::coordinator
