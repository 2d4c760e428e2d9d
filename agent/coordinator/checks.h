#pragma once

#include <optional>

#include "common/clock.h"
#include "control.pb.h"

namespace weightsync::coordinator {

// What verification and audits have found. It outlasts the replicas, as a failed engine often exits.
class Checks {
 public:
  struct Last {
    std::optional<pb::LastCheck> check;
    std::optional<Time> at;  // Unset until the next Advance.
  };

  // Engines may call update in a loop, so a result that tells nothing new is not recorded.
  void Record(const pb::LastCheck& check);
  // One replica's pass does not hide how another fared with the same version.
  void RecordAudit(const pb::LastCheck& check);
  // Dates the results that are new.
  void Advance(Time now);

  const Last& last() const { return last_; }
  const Last& last_audit() const { return last_audit_; }
  int64_t repairs() const { return repairs_; }

 private:
  Last last_;
  Last last_audit_;
  int64_t repairs_ = 0;
};

}  // namespace weightsync::coordinator
