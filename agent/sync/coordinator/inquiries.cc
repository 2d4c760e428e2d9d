#include "agent/sync/coordinator/inquiries.h"

#include "agent/sync/coordinator/admission.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync {
namespace {

constexpr char kPending[] = "pending";

}  // namespace

void Inquiries::Open(LinkId link, const pb::Event& event, const Spec& spec, Time now) {
  const pb::CheckRequest& request = event.check();
  Inquiry inquiry{link, {}, now + CheckPatience(request, spec)};
  inquiry.answer.set_sequence(event.sequence());
  pb::CheckAnswer& answer = *inquiry.answer.mutable_checked();
  if (open_.size() >= kMaxConnections) {
    *answer.mutable_failure() =
        ToFailure(Unavailable(kMaxConnections, " checks are waiting, which is the limit."));
    return post_(link, inquiry.answer);
  }
  std::vector<std::string> others;
  for (auto& [key, replica] : replicas_) {
    if ((!request.group().empty() && request.group() != replica.group()) ||
        (!request.replica().empty() && request.replica() != replica.name())) {
      others.push_back(Quoted(replica.group() + "/" + replica.name()));
      continue;
    }
    replica.RequestAudit();
    pb::AuditResult& result = *answer.add_results();
    result.set_group(replica.group());
    result.set_replica(replica.name());
    result.set_result(kPending);
    result.set_message("it has not finished an update since. It is audited in its next one.");
  }
  if (answer.results().empty()) {
    *answer.mutable_failure() = ToFailure(
        others.empty() ? Unavailable("no replica has joined the sync.")
                       : SpecError("no replica has that group and name. There are ", Listed(others), "."));
  }
  open_.push_back(std::move(inquiry));
}

void Inquiries::Advance(Time now) {
  std::erase_if(open_, [&](Inquiry& inquiry) {
    bool waiting = false;
    for (pb::AuditResult& result : *inquiry.answer.mutable_checked()->mutable_results()) {
      if (result.result() != kPending) continue;
      const auto found = replicas_.find({result.group(), result.replica()});
      if (found != replicas_.end() && !found->second.audit_requested()) {
        result = found->second.last_audit();
      } else if (found == replicas_.end() || found->second.team().members().empty()) {
        result.set_result("skipped");
        result.set_message("it has left the sync.");
      } else {
        waiting = true;
      }
    }
    if (waiting && now < inquiry.deadline) return false;
    post_(inquiry.link, inquiry.answer);
    return true;
  });
}

}  // namespace weightsync
