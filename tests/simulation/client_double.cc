#include "tests/simulation/client_double.h"

#include "common/protocol.h"
#include "common/status.h"
#include "tests/simulation/settings.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

// The agent enforces the timeout. The client waits longer, so that it gives up only on a frozen agent.
constexpr Duration kClientTimeout = kTimeout + 4s;

absl::Status Disconnected() { return absl::CancelledError("the agent closed the connection."); }

}  // namespace

ClientDouble::ClientDouble(Host host, pb::Join identity, RoleDouble& role)
    : host_(std::move(host)), role_(role), join_(std::move(identity)) {
  join_.set_token(Dice().Next());
}

void ClientDouble::Kill() {
  if (!std::exchange(ended_, true)) host_.on_end(join_.token());
  if (socket_ != nullptr) socket_->Shutdown();
}

absl::Status ClientDouble::Connect() {
  if (ended_) return Unavailable("this rank has ended.");
  socket_ = host_.dial();
  if (socket_ == nullptr) return Unavailable("no agent answers.");
  pb::ToAgent message;
  message.mutable_hello()->set_protocol(kProtocol);
  socket_->Send(message);
  role_.FillJoin(*message.mutable_join() = join_);
  socket_->Send(message);

  pb::ToRank answer;
  while (!answer.has_joined()) {
    ASSIGN_OR_RETURN(answer, Receive(Now() + kClientTimeout));
    if (!answer.has_failure()) continue;
    std::exchange(socket_, nullptr)->Shutdown();
    return OnFailure(answer.failure());
  }
  const pb::Joined& joined = answer.joined();
  if (joined.resource() != join_.resource()) join_.set_holds(0);
  join_.set_resource(joined.resource());
  join_.set_group(joined.group());
  join_.set_resumed(true);
  rejoin_when_idle_ = false;
  ++connections_;
  return absl::OkStatus();
}

void ClientDouble::Rejoin() {
  while (socket_ != nullptr && socket_->hung_up()) {
    // The agent's last message may say that this rank was superseded.
    if (const absl::StatusOr<pb::ToRank> last = Receive(Now()); last.ok())
      OnFailure(last->failure()).IgnoreError();
  }
  if (socket_ == nullptr && rejoin_when_idle_) Connect().IgnoreError();
}

absl::StatusOr<pb::ToRank> ClientDouble::Receive(Time deadline) {
  std::optional<pb::ToRank> message = socket_->Receive(deadline);
  if (message && !ended_) return *std::move(message);
  const bool silent = !socket_->hung_up() && !ended_;
  std::exchange(socket_, nullptr)->Shutdown();
  gave_up_ |= silent;
  rejoin_when_idle_ |= !silent;
  return silent ? Timeout("the agent at the socket said nothing.") : Disconnected();
}

absl::Status ClientDouble::OnFailure(const pb::Failure& failure) {
  if (failure.kind() == pb::Failure::SUPERSEDED) Kill();
  if (failure.kind() == pb::Failure::CHECK) join_.set_holds(0);
  return FromFailure(failure);
}

absl::StatusOr<pb::Report> ClientDouble::Call(pb::Call call, Time stop) {
  gave_up_ = false;
  raised_ = absl::OkStatus();
  role_.BeginCall(call);
  absl::Status sent = SendCall(call);
  // The agent may have restarted while the rank was idle.
  if (sent == Disconnected()) sent = SendCall(call);
  absl::StatusOr<pb::Report> report = sent.ok() ? AwaitReport(stop) : sent;
  if (report.ok()) {
    join_.set_seen(std::max(join_.seen(), report->version()));
    if (report->version() != 0) join_.set_holds(report->version());
    if (report->has_digest()) digest_ = report->digest();
  } else if (!raised_.ok()) {
    report = raised_;
  }
  role_.EndCall(call, report);
  return report;
}

absl::Status ClientDouble::SendCall(const pb::Call& call) {
  if (socket_ == nullptr) RETURN_IF_ERROR(Connect());
  pb::ToAgent message;
  *message.mutable_call() = call;
  if (call.kind() == pb::Call::UPDATE && digest_.version() != 0 && digest_.version() == join_.holds())
    *message.mutable_call()->mutable_digest() = digest_;
  socket_->Send(message);
  ASSIGN_OR_RETURN(const pb::ToRank answer, Receive(Now() + kClientTimeout));
  if (answer.has_failure()) return OnFailure(answer.failure());
  Require(answer.has_progress(), "the agent sent a message out of turn.");
  join_.set_publishes(std::max(join_.publishes(), call.publishes()));
  return absl::OkStatus();
}

absl::StatusOr<pb::Report> ClientDouble::AwaitReport(Time stop) {
  pb::ToAgent answer;
  while (true) {
    if (stop != Time::max() && !socket_->AwaitMessage(stop)) {
      stop = Time::max();
      answer.mutable_stop();
      socket_->Send(answer);
    }
    ASSIGN_OR_RETURN(pb::ToRank message, Receive(Now() + kClientTimeout));
    if (message.has_failure()) return OnFailure(message.failure());
    if (message.has_report()) return std::move(*message.mutable_report());
    if (message.has_progress()) continue;
    *answer.mutable_ack() = Handle(message);
    socket_->Send(answer);
  }
}

pb::Ack ClientDouble::Handle(const pb::ToRank& request) {
  Require(request.has_hook() || request.has_batch(), "the agent sent a message out of turn.");
  Sleep(Dice().UpTo(2ms));
  pb::Ack ack;
  if (request.has_batch()) {
    ack.set_slot(request.batch().slot());
    if (raised_.ok()) raised_ = role_.RunBatch(request.batch(), socket_->memories());
  } else {
    ack.set_hook(true);
    if (raised_.ok() && request.hook().has_before_update()) join_.set_holds(0);
    if (raised_.ok()) raised_ = role_.RunHook(request.hook(), ack);
  }
  if (!raised_.ok()) ack.set_error(std::string(raised_.message()));
  return ack;
}

}  // namespace weightsync::simulation
