#include "agent/transport/receiver_session.h"

#include "agent/transport/always_run.h"
#include "agent/transport/net/channel.h"
#include "agent/transport/net/socket.h"
#include "agent/transport/pooled_message.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::transport {

// Well above any link's window, so that the notes for the moves in flight are always read.
constexpr size_t kMostUnreadMessages = 64;
constexpr size_t kMostEndingBytes = 4000;

Outcome OutcomeOf(const pb::Ending& ending) {
  const bool may_be_ok = ending.kind() == pb::Ending::ANSWERED;
  const auto code = ending.code() != 0 || may_be_ok ? static_cast<absl::StatusCode>(ending.code())
                                                    : absl::StatusCode::kUnavailable;
  return {ending.kind(), {code, Clipped(ending.message(), kMostEndingBytes)}};
}

ReceiverSession::ReceiverSession(std::shared_ptr<Connection> connection, Backend* backend,
                                 LinkOptions options)
    : connection_(std::move(connection)),
      options_(std::move(options)),
      capabilities_(backend != nullptr ? std::optional(backend->capabilities()) : std::nullopt) {}

std::shared_ptr<ReceiverSession> ReceiverSession::Open(std::shared_ptr<Connection> connection,
                                                       Backend* backend, LinkOptions options) {
  std::shared_ptr<ReceiverSession> session(
      new ReceiverSession(std::move(connection), backend, std::move(options)));
  pb::SessionHello hello;
  hello.set_protocol(kProtocol);
  hello.set_sync(session->sync().account.sync);
  if (backend != nullptr) hello.set_transport(backend->capabilities().transport);
  SendMessage(*session->connection_, hello, [session, backend](const absl::Status& sent) {
    if (sent.ok() && backend != nullptr) session->Connect(backend);
    session->Listen();
  });
  return session;
}

void ReceiverSession::Connect(Backend* backend) {
  if (state().failure) return;
  LinkOptions options = options_;
  options.local_host = connection_->local().host;
  const absl::StatusOr<std::shared_ptr<Link>> link = backend->Connect(options, shared_from_this());
  if (!link.ok()) return Fail(link.status());
  mutex_.Lock();
  link_ = *link;
  mutex_.Unlock();
  (*link)->Start();
}

void ReceiverSession::Listen() {
  const auto message = NewPooledMessage<pb::ToReceiver>();
  ReadMessage(connection_, kMaxPeerMessageBytes, *message,
              AlwaysRun([self = shared_from_this(), message](const absl::Status& read) {
                if (read.ok()) return self->Hear(message);
                self->Close({pb::Ending::REFUSED, self->Explained(read)});
                self->Abort(read);  // A reactor that is stopping runs no more tasks.
              }));
}

absl::Status ReceiverSession::Explained(const absl::Status& lost) const {
  absl::MutexLock lock(&mutex_);
  if (answered_ || lost != SocketError(0)) return lost;
  return Unavailable(
      "it closed the connection unanswered, as an agent does if only one of the two has --tls-dir. Its log "
      "has the reason.");
}

void ReceiverSession::Hear(const std::shared_ptr<pb::ToReceiver>& heard) {
  const pb::ToReceiver& message = *heard;
  if (message.has_ending() && message.ending().kind() >= pb::Ending::REFUSED) {
    Outcome outcome = OutcomeOf(message.ending());
    if (outcome.kind != pb::Ending::REFUSED)
      outcome.status =
          Prefixed(absl::StrCat("the agent at ", peer(), state().link == nullptr ? " refuses" : " says"),
                   outcome.status);
    Close(outcome);
  }
  absl::ReleasableMutexLock lock(&mutex_);
  if (state_.failure) {
    lock.Release();
    return Listen();  // It fails, and so aborts the link even if the reactor has stopped.
  }
  answered_ = true;
  if (!state_.heard) state_.heard = Clock::now();
  if (message.has_note()) {
    const std::shared_ptr<Link> link = link_;
    lock.Release();
    if (link != nullptr) link->Hear(message.note());
    return Listen();
  }
  message.has_heartbeat() ? void(heartbeat_ = true) : inbox_.push_back(heard);
  Wake();
  inbox_full_ = inbox_.size() >= kMostUnreadMessages;
  if (inbox_full_) return;
  lock.Release();
  Listen();
}

ReceiverSession::State ReceiverSession::state() const {
  absl::MutexLock lock(&mutex_);
  return state_;
}

void ReceiverSession::Ask(const pb::PieceQuery& query, Time deadline, std::shared_ptr<StreamGroup> group) {
  pb::ToSender message;
  *message.mutable_query() = query;
  if (deadline != Time::max())
    message.set_timeout_micros(std::chrono::ceil<std::chrono::microseconds>(deadline - Clock::now()).count());
  mutex_.Lock();
  group_ = std::move(group);
  state_.heard.reset();
  heartbeat_ = false;
  mutex_.Unlock();
  SendMessage(*connection_, message);
}

std::shared_ptr<pb::ToReceiver> ReceiverSession::Next() {
  absl::ReleasableMutexLock lock(&mutex_);
  if (inbox_.empty()) return nullptr;
  std::shared_ptr<pb::ToReceiver> next = std::move(inbox_.front());
  inbox_.pop_front();
  const bool resumes = std::exchange(inbox_full_, false);
  lock.Release();
  if (resumes) Listen();
  return next;
}

bool ReceiverSession::TakeHeartbeat() {
  absl::MutexLock lock(&mutex_);
  return std::exchange(heartbeat_, false);
}

void ReceiverSession::Close(const Outcome& outcome) {
  absl::ReleasableMutexLock lock(&mutex_);
  if (!state_.failure) state_.failure = outcome;
  Wake();
  const absl::Status cause = state_.failure->status;
  // On the connection's thread, so that the link is never aborted inside a call of its own, or before Start.
  connection_->Post([self = shared_from_this(), cause] { self->Abort(cause); });
  connection_->Close(cause);
  const bool resume = std::exchange(inbox_full_, false);
  lock.Release();
  if (resume) Listen();
}

void ReceiverSession::Abort(const absl::Status& cause) {
  absl::ReleasableMutexLock lock(&mutex_);
  const std::shared_ptr<Link> link = std::exchange(link_, nullptr);
  state_.link = nullptr;
  lock.Release();
  if (link != nullptr) link->Abort(cause);
}

void ReceiverSession::Tell(std::string note) {
  pb::ToSender message;
  message.set_note(std::move(note));
  SendMessage(*connection_, message);
}

void ReceiverSession::Ready(std::string via) {
  absl::MutexLock lock(&mutex_);
  state_.link = link_;
  state_.via = std::move(via);
  Wake();
}

void ReceiverSession::Degrade(const absl::Status& cause) {
  absl::MutexLock lock(&mutex_);
  state_.degraded.Update(cause);
}

void ReceiverSession::Wake() {
  if (group_ != nullptr) group_->Wake();
}

}  // namespace weightsync::transport
