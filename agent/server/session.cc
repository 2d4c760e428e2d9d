#include "agent/server/session.h"

#include <atomic>

#include "absl/strings/ascii.h"
#include "agent/coordinator/admission.h"
#include "agent/coordinator/status_requests.h"
#include "agent/coordinator/sync_state.h"
#include "agent/node/rank.h"
#include "agent/server/syncs.h"
#include "common/log.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"
#include "common/thread.h"

namespace weightsync::server {
namespace {

constexpr std::chrono::seconds kHandshakeTimeout(30);
constexpr std::chrono::milliseconds kHangUpPoll(200);

// Returns a join or a question.
absl::StatusOr<pb::ToAgent> Handshake(window::Channel& channel, const Reception& reception,
                                      std::optional<PodIdentity>& pod) {
  const Time deadline = Clock::now() + kHandshakeTimeout;
  // A client that has yet to prove its pod is given little memory.
  ASSIGN_OR_RETURN(
      pb::ToAgent message,
      channel.Receive(deadline, reception.reviewer != nullptr ? kMaxHelloBytes : kMaxMessageBytes));
  if (!message.has_hello()) return Unavailable("the client's first message is not a hello.");
  if (const pb::Hello& hello = message.hello(); hello.protocol() != kProtocol) {
    return Unavailable("the client (release ", Quoted(hello.release().substr(0, 64)), ") speaks protocol ",
                       hello.protocol(), ", and the agent (release ", Quoted(kRelease), ") speaks protocol ",
                       kProtocol, ". Upgrade the older one.");
  }
  if (reception.reviewer != nullptr) {
    absl::StatusOr<PodIdentity> reviewed = reception.reviewer->Review(message.hello().pod_token());
    if (absl::IsInvalidArgument(reviewed.status()))
      reception.counters.Count(kRefusedRanks, {{"reason", "token"}});
    ASSIGN_OR_RETURN(pod, std::move(reviewed));
  }
  pb::ToRank welcome;
  welcome.mutable_welcome()->set_protocol(kProtocol);
  welcome.mutable_welcome()->set_release(kRelease);
  channel.Send(welcome);

  ASSIGN_OR_RETURN(message, channel.Receive(deadline));
  if (!message.has_join() && !message.has_check() && !message.has_status())
    return Unavailable("the client's second message is not a join.");
  return message;
}

absl::StatusOr<pb::Directive> AskCoordinator(window::Channel& channel, node::CoordinatorClient& coordinator,
                                             pb::Event event, Duration patience) {
  pb::ToRank progress;
  progress.mutable_progress()->set_timeout_seconds(Seconds(patience));
  channel.Send(progress);
  const std::shared_ptr<node::PendingCall> pending = coordinator.Ask(std::move(event));
  for (const Time deadline = Clock::now() + patience; Clock::now() < deadline;) {
    if (auto answer = pending->directives.Pop(Clock::now() + kHangUpPoll)) return *std::move(answer);
    RETURN_IF_ERROR(pending->interrupt.status());
    if (!absl::IsDeadlineExceeded(channel.Receive(Clock::now()).status())) return absl::CancelledError();
  }
  return Timeout("the coordinator at ", coordinator.address(), " did not answer.");
}

// A client may ask these two in place of joining. Each ends as a rank's session does, with kCancelled, unless
// it cannot be answered.
absl::Status AnswerCheck(window::Channel& channel, node::Node& node, const pb::CheckRequest& request) {
  const Duration patience = coordinator::CheckPatience(request, *node.spec()) + coordinator::kGrace;
  pb::Event event;
  *event.mutable_check() = request;
  ASSIGN_OR_RETURN(const pb::Directive answer,
                   AskCoordinator(channel, node.coordinator(), std::move(event), patience));
  pb::ToRank message;
  *message.mutable_checked() = answer.checked();
  channel.Send(message);
  return absl::CancelledError();
}

absl::Status AnswerStatus(window::Channel& channel, node::Node& node, const pb::StatusRequest& request) {
  const Duration patience =
      2 * coordinator::StatusRequests::kPatience + (request.has_trial() ? node.spec()->timeout : Duration());
  pb::Event event;
  *event.mutable_status() = request;
  const absl::StatusOr<pb::Directive> answer =
      AskCoordinator(channel, node.coordinator(), std::move(event), patience);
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

// Timeouts and lost ranks are routine in a fleet, and the caller has its error. Wrong weights are not.
void LogCall(const node::Rank& rank, const pb::Call& call, const absl::StatusOr<pb::Report>& report) {
  const pb::Join& join = rank.identity();
  if (rank.short_of_memory())
    LogSparingly(Level::kWarning, "host memory was refused", {{"sync", join.sync()}});
  if (report.ok() && report->repaired() == 0) return;
  const bool wrong = absl::IsDataLoss(report.status());
  const Level level = report.ok() ? Level::kWarning : wrong ? Level::kError : Level::kInfo;
  LogSparingly(level,
               report.ok() ? "repaired an engine"
               : wrong     ? "a check failed"
                           : "a call failed",
               {{"sync", join.sync()},
                {"rank", coordinator::RankName(join)},
                {"call", absl::AsciiStrToLower(pb::Call::Kind_Name(call.kind()))},
                {"cause", report.ok() ? report->reason() : std::string(report.status().message())}});
}

// Reads on this thread while the calls run on another, so that a client's death is seen at once.
absl::Status Converse(window::Channel& channel, node::Rank& rank) {
  Queue<std::optional<pb::Call>> calls;  // An empty entry says to prepare for a new version.
  // A client may send its next call before the thread is back from answering the last.
  std::atomic<int> unanswered = 0;
  const auto answer = [&] {
    for (Time expiry = Time::max();; expiry = rank.expiry()) {
      if (const auto next = calls.Pop(expiry); next && *next) {
        if (!rank.Answer(**next, std::bind_front(LogCall, std::cref(rank)))) return channel.StopReceiving();
        --unanswered;
        rank.lookahead().EndCall(rank.held());
      } else if (next) {
        rank.Prepare();
      } else if (calls.closed()) {
        return;
      } else {
        rank.Expire();
      }
    }
  };
  rank.lookahead().OnDue([&calls] { calls.Push(std::nullopt); });
  absl::StatusOr<std::jthread> caller = StartThread("another client", answer);
  absl::Status status = caller.status();

  bool serving = false;
  while (status.ok()) {
    absl::StatusOr<pb::ToAgent> message = channel.Receive();
    if (!message.ok()) {
      status = message.status();
    } else if (message->has_ack()) {
      status = rank.pump().Acknowledge(message->ack());
    } else if (message->has_stop()) {
      if (std::exchange(serving, false)) rank.StopServing();
    } else if (message->has_call() && !serving && ++unanswered <= 2) {
      serving = message->call().kind() == pb::Call::SERVE;
      rank.lookahead().BeginCall();
      calls.Push(std::move(*message->mutable_call()));
    } else {
      status = Unavailable("the client sent a message out of turn.");
    }
  }
  rank.lookahead().OnDue(nullptr);
  rank.Abandon(status);
  calls.Close();
  return status;
}

absl::StatusOr<std::unique_ptr<node::Rank>> Admit(const std::shared_ptr<window::Channel>& channel,
                                                  const Reception& reception,
                                                  const std::optional<PodIdentity>& pod, pb::Join join,
                                                  std::shared_ptr<RoleGrant>& grant) {
  join.clear_pod();
  join.clear_pod_name();
  if (pod) {
    absl::StatusOr<std::shared_ptr<RoleGrant>> taken = reception.syncs.roles().Take(*pod, join);
    if (absl::IsInvalidArgument(taken.status()))
      reception.counters.Count(kRefusedRanks, {{"reason", "role"}});
    ASSIGN_OR_RETURN(grant, std::move(taken));
  }
  ASSIGN_OR_RETURN(const std::shared_ptr<node::Node> node, reception.syncs.FindNode(join.sync()));
  if (join.resource() != reception.syncs.UidOf(join.sync())) join.clear_holds();
  return node::Rank::Join(node, channel, std::move(join));
}

// Puts the result where the pod's owner will look for it.
void NoteJoin(Syncs& syncs, const PodIdentity& pod, const std::string& asked, const absl::Status& result) {
  // A stranger may not write in the status of another namespace's resource.
  if (asked.starts_with(pod.name_space + "/")) syncs.NoteJoin(asked, result);
  // A rank that names the wrong resource, as without WEIGHTSYNC_SYNC, is awaited by those that select its
  // pod.
  const std::vector<std::string> selecting = syncs.roles().Selecting(pod);
  if (result.ok() || std::ranges::find(selecting, asked) != selecting.end()) return;
  for (const std::string& sync : selecting) syncs.NoteJoin(sync, result);
}

absl::Status Serve(const std::shared_ptr<window::Channel>& channel, const Reception& reception) {
  std::optional<PodIdentity> pod;
  ASSIGN_OR_RETURN(pb::ToAgent request, Handshake(*channel, reception, pod));
  std::string& name = request.has_check()    ? *request.mutable_check()->mutable_sync()
                      : request.has_status() ? *request.mutable_status()->mutable_sync()
                                             : *request.mutable_join()->mutable_sync();
  // A pod names a resource of its own namespace.
  if (pod && name.find('/') == std::string::npos) name = pod->name_space + "/" + name;
  if (!request.has_join()) {
    if (pod) RETURN_IF_ERROR(reception.syncs.roles().CheckAny(*pod, name));
    ASSIGN_OR_RETURN(const std::shared_ptr<node::Node> node, reception.syncs.FindNode(name));
    return request.has_check() ? AnswerCheck(*channel, *node, request.check())
                               : AnswerStatus(*channel, *node, request.status());
  }
  const std::string sync = name;
  auto grant = std::make_shared<RoleGrant>();
  const absl::StatusOr<std::unique_ptr<node::Rank>> rank =
      Admit(channel, reception, pod, std::move(*request.mutable_join()), grant);
  if (pod) NoteJoin(reception.syncs, *pod, sync, rank.status());
  if (!rank.ok()) return rank.status();

  pb::ToRank joined;
  *joined.mutable_joined() = (*rank)->Greeting();
  joined.mutable_joined()->set_resource(reception.syncs.UidOf(sync));
  channel->Send(joined, (*rank)->pump().window().descriptor());
  // A call that is under way is told the cause. An idle client learns it when it next tries to join.
  const auto end = [&](const absl::Status& cause) {
    (*rank)->Evict(cause);
    channel->StopReceiving();
  };
  const Interrupt::Watch closing((*rank)->closing(), end);
  const Interrupt::Watch revoked(grant->revoked, end);
  return Converse(*channel, **rank);
}

}  // namespace

void RunSession(const std::shared_ptr<window::Channel>& channel, const Reception& reception) {
  const absl::Status status = Serve(channel, reception);
  if (!absl::IsCancelled(status)) {
    LogSparingly(Level::kInfo, "refused a client", {{"cause", std::string(status.message())}});
    channel->SendFailure(status);
  }
  channel->Shutdown();
}

}  // namespace weightsync::server
