#include "agent/server/session.h"

#include <atomic>

#include "absl/strings/ascii.h"
#include "agent/server/questions.h"
#include "agent/server/syncs.h"
#include "agent/sync/coordinator/admission.h"
#include "agent/sync/rank.h"
#include "common/log.h"
#include "common/protocol.h"
#include "common/text.h"
#include "common/thread.h"

namespace weightsync {
namespace {

constexpr std::chrono::seconds kHandshakeTimeout(30);

// Returns a join or a question.
absl::StatusOr<pb::ToAgent> Handshake(Channel& channel, const Reception& reception,
                                      std::optional<PodIdentity>& pod) {
  const Time deadline = Clock::now() + kHandshakeTimeout;
  // A client that has yet to prove its pod is given little memory.
  absl::StatusOr<pb::ToAgent> message =
      channel.Receive(deadline, reception.reviewer != nullptr ? kMaxHelloBytes : kMaxMessageBytes);
  if (!message.ok()) return message.status();
  if (!message->has_hello()) return Unavailable("the client's first message is not a hello.");
  if (const pb::Hello& hello = message->hello(); hello.protocol() != kProtocol) {
    return Unavailable("the client (release ", Quoted(hello.release().substr(0, 64)), ") speaks protocol ",
                       hello.protocol(), ", and the agent (release ", Quoted(kRelease), ") speaks protocol ",
                       kProtocol, ". Upgrade the older one.");
  }
  if (reception.reviewer != nullptr) {
    absl::StatusOr<PodIdentity> reviewed = reception.reviewer->Review(message->hello().pod_token());
    if (absl::IsInvalidArgument(reviewed.status()))
      reception.counters.Count(kRefusedRanks, {{"reason", "token"}});
    if (!reviewed.ok()) return reviewed.status();
    pod = *std::move(reviewed);
  }
  pb::ToRank welcome;
  welcome.mutable_welcome()->set_protocol(kProtocol);
  welcome.mutable_welcome()->set_release(kRelease);
  channel.Send(welcome);

  message = channel.Receive(deadline);
  if (!message.ok()) return message.status();
  if (!message->has_join() && !message->has_check() && !message->has_status())
    return Unavailable("the client's second message is not a join.");
  return message;
}

// Timeouts and lost ranks are routine in a fleet, and the caller has its error. Wrong weights are not.
void LogCall(const Rank& rank, const pb::Call& call, const absl::StatusOr<pb::Report>& report) {
  const pb::Join& join = rank.identity();
  if (rank.short_of_memory())
    LogSparingly(Level::kWarning, "host memory was refused", {{"sync", join.sync()}});
  if (report.ok() && report->repaired() == 0) return;
  const bool wrong = absl::IsDataLoss(report.status());
  LogSparingly(report.ok() ? Level::kWarning
               : wrong     ? Level::kError
                           : Level::kInfo,
               report.ok() ? "repaired an engine"
               : wrong     ? "a check failed"
                           : "a call failed",
               {{"sync", join.sync()},
                {"rank", RankName(join)},
                {"call", absl::AsciiStrToLower(pb::Call::Kind_Name(call.kind()))},
                {"cause", report.ok() ? report->reason() : std::string(report.status().message())}});
}

// Reads on this thread while the calls run on another, so that a client's death is seen at once.
absl::Status Converse(Channel& channel, Rank& rank) {
  Queue<std::optional<pb::Call>> calls;  // With none, it is time to prepare for a new version.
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

absl::StatusOr<std::unique_ptr<Rank>> Admit(const std::shared_ptr<Channel>& channel,
                                            const Reception& reception, const std::optional<PodIdentity>& pod,
                                            pb::Join join, std::shared_ptr<Claim>& claim) {
  join.clear_pod();
  if (pod) {
    absl::StatusOr<std::shared_ptr<Claim>> taken = reception.syncs.roles().Take(*pod, join);
    if (absl::IsInvalidArgument(taken.status()))
      reception.counters.Count(kRefusedRanks, {{"reason", "role"}});
    if (!taken.ok()) return taken.status();
    claim = *std::move(taken);
  }
  const absl::StatusOr<std::shared_ptr<Node>> node = reception.syncs.FindNode(join.sync());
  if (!node.ok()) return node.status();
  if (join.resource() != reception.syncs.UidOf(join.sync())) join.clear_holds();
  return Rank::Join(*node, channel, std::move(join));
}

absl::Status Serve(const std::shared_ptr<Channel>& channel, const Reception& reception) {
  std::optional<PodIdentity> pod;
  absl::StatusOr<pb::ToAgent> request = Handshake(*channel, reception, pod);
  if (!request.ok()) return request.status();
  std::string& name = request->has_check()    ? *request->mutable_check()->mutable_sync()
                      : request->has_status() ? *request->mutable_status()->mutable_sync()
                                              : *request->mutable_join()->mutable_sync();
  // A pod names a resource of its own namespace.
  if (pod && name.find('/') == std::string::npos) name = pod->name_space + "/" + name;
  if (!request->has_join()) {
    if (pod) RETURN_IF_ERROR(reception.syncs.roles().CheckAny(*pod, name));
    const absl::StatusOr<std::shared_ptr<Node>> node = reception.syncs.FindNode(name);
    if (!node.ok()) return node.status();
    return request->has_check() ? AnswerCheck(*channel, **node, request->check())
                                : AnswerStatus(*channel, **node, request->status());
  }
  const std::string sync = name;
  auto claim = std::make_shared<Claim>();
  const absl::StatusOr<std::unique_ptr<Rank>> rank =
      Admit(channel, reception, pod, std::move(*request->mutable_join()), claim);
  // A stranger may not write in the status of another namespace's resource.
  if (pod && sync.starts_with(pod->name_space + "/")) reception.syncs.NoteJoin(sync, rank.status());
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
  const Interrupt::Watch revoked(claim->revoked, end);
  return Converse(*channel, **rank);
}

}  // namespace

void RunSession(const std::shared_ptr<Channel>& channel, const Reception& reception) {
  const absl::Status status = Serve(channel, reception);
  if (!absl::IsCancelled(status)) {
    LogSparingly(Level::kInfo, "refused a client", {{"cause", std::string(status.message())}});
    channel->SendFailure(status);
  }
  channel->Shutdown();
}

}  // namespace weightsync
