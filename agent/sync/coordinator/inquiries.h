#pragma once

#include <list>

#include "agent/sync/coordinator/trainer.h"

namespace weightsync {

// The calls of `weightsync check` that wait for their audits.
class Inquiries {
 public:
  Inquiries(Replicas& replicas, const Post& post) : replicas_(replicas), post_(post) {}

  void Open(LinkId link, const pb::Event& event, const Spec& spec, Time now);
  // Call it before any replica is erased.
  void Advance(Time now);

 private:
  struct Inquiry {
    LinkId link;
    pb::Directive answer;  // A result is "pending" until its replica's audit has ended.
    Time deadline;
  };

  Replicas& replicas_;
  const Post& post_;
  std::list<Inquiry> open_;
};

}  // namespace weightsync
