#include "agent/coordinator/check_requests.h"

#include "agent/coordinator/admission.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::coordinator {

constexpr char kPending[] = "pending";

void CheckRequests::Open(ConnectionId connection, const pb::Event& event, const Spec& spec, Time now) {
  const pb::CheckRequest& request = event.check();
  Request open{connection, {}, now + CheckPatience(request, spec)};
  open.answer.set_sequence(event.sequence());
  pb::CheckAnswer& answer = *open.answer.mutable_checked();
  if (open_.size() >= kMaxConnections) {
    *answer.mutable_failure() =
        ToFailure(Unavailable(kMaxConnections, " checks are waiting, which is the limit."));
    return post_(connection, open.answer);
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
  open_.push_back(std::move(open));
}

void CheckRequests::Advance(Time now) {
  std::erase_if(open_, [&](Request& request) {
    bool waiting = false;
    for (pb::AuditResult& result : *request.answer.mutable_checked()->mutable_results()) {
      if (result.result() != kPending) continue;
      const auto found = replicas_.find({result.group(), result.replica()});
      if (found != replicas_.end() && !found->second.audit_requested()) {
        result = found->second.last_audit();
      } else if (found == replicas_.end() || found->second.ranks().members().empty()) {
        result.set_result("skipped");
        result.set_message("it has left the sync.");
      } else {
        waiting = true;
      }
    }
    if (waiting && now < request.deadline) return false;
    post_(request.connection, request.answer);
    return true;
  });
}

}  // namespace weightsync::coordinator
