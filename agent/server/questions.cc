#include "agent/server/questions.h"

#include "agent/sync/coordinator/admission.h"
#include "agent/sync/coordinator/board.h"
#include "agent/sync/coordinator/polls.h"
#include "common/status.h"

namespace weightsync {
namespace {

constexpr std::chrono::milliseconds kHangUpPoll(200);

void SendPatience(Channel& channel, Duration patience) {
  pb::ToRank message;
  message.mutable_progress()->set_timeout_seconds(Seconds(patience));
  channel.Send(message);
}

absl::StatusOr<pb::Directive> AskCoordinator(Channel& channel, Link& link, pb::Event event,
                                             Duration patience) {
  const std::shared_ptr<Exchange> exchange = link.Ask(std::move(event));
  for (const Time deadline = Clock::now() + patience; Clock::now() < deadline;) {
    if (auto answer = exchange->directives.Pop(Clock::now() + kHangUpPoll)) return *std::move(answer);
    RETURN_IF_ERROR(exchange->interrupt.status());
    if (!absl::IsDeadlineExceeded(channel.Receive(Clock::now()).status())) return absl::CancelledError();
  }
  return Timeout("the coordinator at ", link.coordinator(), " did not answer.");
}

}  // namespace

absl::Status AnswerCheck(Channel& channel, Node& node, const pb::CheckRequest& request) {
  const Duration patience = CheckPatience(request, *node.spec()) + kGrace;
  SendPatience(channel, patience);
  pb::Event event;
  *event.mutable_check() = request;
  const absl::StatusOr<pb::Directive> answer =
      AskCoordinator(channel, node.link(), std::move(event), patience);
  if (!answer.ok()) return answer.status();
  pb::ToRank message;
  *message.mutable_checked() = answer->checked();
  channel.Send(message);
  return absl::CancelledError();
}

absl::Status AnswerStatus(Channel& channel, Node& node, const pb::StatusRequest& request) {
  const Duration patience = 2 * Polls::kPatience + (request.has_trial() ? node.spec()->timeout : Duration());
  SendPatience(channel, patience);
  pb::Event event;
  *event.mutable_status() = request;
  const absl::StatusOr<pb::Directive> answer =
      AskCoordinator(channel, node.link(), std::move(event), patience);
  pb::Overview overview = answer.value_or(pb::Directive()).overview();
  if (!answer.ok()) {
    overview.add_failures(std::string(answer.status().message()));
    overview.set_unix_micros(absl::ToUnixMicros(absl::Now()));
    pb::Observation& own = *overview.add_nodes();
    own.set_node(node.address());
    node.Observe((*own.mutable_syncs())[""]);
  }
  for (pb::Observation& observation : *overview.mutable_nodes()) {
    pb::SyncState state = std::move((*observation.mutable_syncs())[""]);
    observation.clear_syncs();
    (*observation.mutable_syncs())[node.account().sync] = std::move(state);
  }
  pb::ToRank message;
  message.set_overview(overview.SerializeAsString());
  channel.Send(message);
  return absl::CancelledError();
}

}  // namespace weightsync
