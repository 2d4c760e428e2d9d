#pragma once

#include <optional>
#include <string>

#include "common/clock.h"
#include "control.pb.h"

namespace weightsync {

// What verification has found. It outlasts the replicas, since an engine that fails often exits at once.
class Checks {
 public:
  // Engines may call update in a loop, so a result that tells nothing new is not recorded.
  void Record(const std::string& replica, uint64_t version, pb::LastCheck::Result result,
              const std::string& message);
  // Dates the last result, if it is new.
  void Advance(Time now) { at_ = at_.value_or(now); }

  const std::optional<pb::LastCheck>& last() const { return last_; }
  Time at() const { return at_.value_or(Time()); }
  int64_t repairs() const { return repairs_; }

 private:
  std::optional<pb::LastCheck> last_;
  std::optional<Time> at_;
  int64_t repairs_ = 0;
};

}  // namespace weightsync
