#pragma once

#include <cstdint>
#include <utility>

#include "common/spec.h"

namespace weightsync {

// When one replica's verified version is next audited.
class AuditSchedule {
 public:
  void Request() { requested_ = true; }
  bool requested() const { return requested_; }

  // Engines may call update in a loop, so only those that take a new version count. One that fails does
  // not count either, which leaves its audit due.
  bool DueAt(const Spec& spec, uint64_t version) const {
    return requested_ || (spec.audit == Spec::Audit::kPeriodic && version != version_ &&
                          (taken_ + 1) % spec.audit_every == 0);
  }
  void NoteTaken(uint64_t version) { taken_ += std::exchange(version_, version) != version ? 1 : 0; }
  // In whatever way.
  void NoteAudited() { requested_ = false; }

 private:
  bool requested_ = false;
  int64_t taken_ = 0;
  uint64_t version_ = 0;
};

}  // namespace weightsync
