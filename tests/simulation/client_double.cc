#include "tests/simulation/client_double.h"

#include "common/protocol.h"
#include "common/status.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

// As GRACE_SECONDS in member.py.
constexpr Duration kPatience = kTimeout + 4s;

absl::Status Disconnected() { return absl::CancelledError("the agent closed the connection."); }

}  // namespace

ClientDouble::ClientDouble(Cluster& cluster, Process& process, int node, const std::string& replica,
                           Sharding sharding)
    : cluster_(cluster), process_(process), node_(node), sharding_(sharding) {
  join_.set_sync(kSync);
  join_.set_role(replica.empty() ? pb::Join::TRAINER : pb::Join::ENGINE);
  join_.set_replica(replica);
  join_.set_rank(sharding.rank);
  join_.set_world_size(sharding.world_size);
  join_.set_token(Dice().Next());
  join_.set_optimizer(trainer());
  *join_.mutable_layout() = sharding.ToMessage();
}

void ClientDouble::Kill() {
  ended_ = true;
  cluster_.chronicle().deaths.emplace(join_.token(), Now());
  if (socket_ != nullptr) socket_->Shutdown();
}

absl::Status ClientDouble::Connect() {
  Agent* agent = cluster_.agent(node_);
  if (agent == nullptr || ended_) return Unavailable("no agent answers.");
  socket_ = agent->Accept();
  agent_ = &agent->process();
  pb::ToAgent message;
  message.mutable_hello()->set_protocol(kProtocol);
  socket_->Send(message);
  *message.mutable_join() = join_;
  message.mutable_join()->set_offloaded(offloaded_);
  socket_->Send(message);
  while (true) {
    const absl::StatusOr<pb::ToRank> answer = Receive(Now() + kPatience);
    if (!answer.ok()) return answer.status();
    if (answer->has_joined()) break;
    if (!answer->has_failure()) continue;
    std::exchange(socket_, nullptr)->Shutdown();
    return Noted(answer->failure());
  }
  ++connections_;
  join_.set_resumed(true);
  return absl::OkStatus();
}

void ClientDouble::Rejoin() {
  while (socket_ != nullptr && socket_->hung_up()) {
    // Its last words may be that this rank was superseded.
    if (const absl::StatusOr<pb::ToRank> last = Receive(Now()); last.ok())
      Noted(last->failure()).IgnoreError();
  }
  if (socket_ == nullptr) Connect().IgnoreError();
}

absl::StatusOr<pb::ToRank> ClientDouble::Receive(Time deadline) {
  std::optional<pb::ToRank> message = socket_->Receive(deadline);
  if (message && !ended_) return *std::move(message);
  const bool silent = !socket_->hung_up() && !ended_;
  std::exchange(socket_, nullptr)->Shutdown();
  result_.gave_up |= silent;
  return silent ? Timeout("the agent at the socket said nothing.") : Disconnected();
}

absl::Status ClientDouble::Noted(const pb::Failure& failure) {
  if (failure.kind() == pb::Failure::SUPERSEDED) Kill();
  if (failure.kind() == pb::Failure::CHECK) join_.set_holds(0);
  return FromFailure(failure);
}

ClientDouble::Result ClientDouble::Call(pb::Call call, Time stop) {
  const Time start = Now();
  result_ = {};
  patches_.clear();
  raised_ = false;
  if (call.kind() == pb::Call::PUBLISH) call.set_publishes(join_.publishes() + 1);
  if (call.kind() == pb::Call::OFFLOAD) overwritten_ |= torn_;
  if (call.kind() == pb::Call::UPDATE && torn_ && !offloaded_)
    call.set_version(std::max<uint64_t>(call.version(), 1));
  if (call.kind() == pb::Call::UPDATE && receipt_.version() != 0 && receipt_.version() == join_.holds())
    *call.mutable_receipt() = receipt_;
  call.set_fresh(!trainer() && fresh_);
  call.set_own_load(call.fresh() && !overwritten_);
  call.set_has_hook(!trainer() && sharding_.cut != Sharding::Cut::kColumns);
  call.set_doubt(doubt_);
  call.set_offloaded(offloaded_);

  absl::Status offered = Offer(call);
  if (offered == Disconnected()) offered = Offer(call);
  result_.report = offered.ok() ? Finish(stop) : offered;
  if (result_.report.ok()) NoteSuccess(call, *result_.report);
  result_.frozen = process_.thaw > start || (agent_ != nullptr && agent_->thaw > start);
  return result_;
}

absl::Status ClientDouble::Offer(const pb::Call& call) {
  if (socket_ == nullptr) RETURN_IF_ERROR(Connect());
  pb::ToAgent message;
  *message.mutable_call() = call;
  socket_->Send(message);
  const absl::StatusOr<pb::ToRank> answer = Receive(Now() + kPatience);
  if (!answer.ok()) return answer.status();
  if (answer->has_failure()) return Noted(answer->failure());
  Require(answer->has_progress(), "the agent sent a message out of turn.");
  join_.set_publishes(std::max(join_.publishes(), call.publishes()));
  return absl::OkStatus();
}

absl::StatusOr<pb::Report> ClientDouble::Finish(Time stop) {
  pb::ToAgent answer;
  while (true) {
    if (stop != Time::max() && !socket_->AwaitMessage(stop)) {
      stop = Time::max();
      answer.mutable_stop();
      socket_->Send(answer);
    }
    absl::StatusOr<pb::ToRank> message = Receive(Now() + kPatience);
    if (!message.ok()) return message.status();
    if (message->has_failure()) return Noted(message->failure());
    if (message->has_report()) return std::move(*message->mutable_report());
    if (message->has_progress()) continue;
    *answer.mutable_ack() = Obey(*message);
    socket_->Send(answer);
  }
}

void ClientDouble::NoteSuccess(const pb::Call& call, const pb::Report& report) {
  join_.set_seen(std::max(join_.seen(), report.version()));
  if (report.version() != 0) join_.set_holds(report.version());
  if (report.has_receipt()) receipt_ = report.receipt();
  if (call.kind() == pb::Call::PUBLISH) {
    marks_ = {};
    marked_since_ = report.version();
  } else if (call.kind() == pb::Call::UPDATE) {
    fresh_ &= report.version() == 0;
    torn_ = offloaded_ = false;
  } else if (call.kind() == pb::Call::OFFLOAD) {
    offloaded_ = true;
  }
}

}  // namespace weightsync::simulation
