#include "agent/transport/sender_session.h"

#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "agent/transport/always_run.h"
#include "agent/transport/device_buffer.h"
#include "agent/transport/net/channel.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"
#include "common/thread.h"

namespace weightsync::transport {

// Closing at once could reset the connection before the receiver has read why. It usually hangs up first.
constexpr std::chrono::seconds kLinger(2);
// A query with no deadline gives up a receiver that has stopped for this long, as a coordinator does a node.
constexpr std::chrono::seconds kLongestStall(40);
constexpr int64_t kLongestTimeoutMicros = int64_t{1} << 50;

absl::Status QueryThreads::Start(std::function<void()> work) {
  absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(closing.status());
  threads_.remove_if([](const Thread& each) { return each.finished.load(); });
  Thread& added = threads_.emplace_back();
  absl::StatusOr<std::jthread> started = StartThread("a query", [&added, work = std::move(work)]() mutable {
    std::exchange(work, nullptr)();
    added.finished = true;
  });
  if (!started.ok()) return threads_.pop_back(), started.status();
  added.thread = *std::move(started);
  return absl::OkStatus();
}

void QueryThreads::Close() {
  closing.Raise(Unavailable("the agent is shutting down."));
  std::list<Thread> joined;
  absl::MutexLock lock(&mutex_);
  joined.swap(threads_);
}

void SenderSession::Accept(std::shared_ptr<Connection> connection, const absl::Status& allowed,
                           FindService find, std::shared_ptr<QueryThreads> threads) {
  const std::shared_ptr<SenderSession> session(new SenderSession(std::move(connection), std::move(threads)));
  const auto hello = std::make_shared<pb::SessionHello>();
  ReadMessage(session->connection_, kMaxHelloBytes, *hello,
              [=, find = std::move(find)](const absl::Status& read) {
                if (read.ok()) session->Greet(*hello, allowed, find);
              });
}

void SenderSession::Greet(const pb::SessionHello& hello, const absl::Status& allowed,
                          const FindService& find) {
  if (!allowed.ok()) return End(pb::Ending::REFUSED, allowed);
  if (hello.protocol() != kProtocol)
    return End(pb::Ending::REFUSED, Unavailable("it speaks protocol ", kProtocol, ", and this node speaks ",
                                                hello.protocol(), "."));
  absl::StatusOr<Service> service = find(hello.sync());
  if (!service.ok()) return End(pb::Ending::REFUSED, Unavailable(service.status().message()));
  service_ = *std::move(service);
  connection_->CloseAt(Time::max(), absl::OkStatus());
  for (Interrupt* closing : {&service_.sync->closing, &threads_->closing})
    watches_.emplace_back(*closing, [this](const absl::Status& cause) { End(pb::Ending::REFUSED, cause); });
  hello.has_transport() ? Connect(hello.transport()) : Ready("");
  Listen();
}

void SenderSession::Connect(pb::Transport transport) {
  SyncContext& sync = *service_.sync;
  Backend* const backend = sync.Find(transport);
  if (backend == nullptr) return Fail(Unavailable("it has no such transport."));
  capabilities_ = backend->capabilities();
  if (const absl::Status permitted = sync.Permits(*capabilities_); !permitted.ok())
    return End(pb::Ending::FORBIDDEN, permitted);
  if (!capabilities_->on_gpu && sync.named() != transport && !sync.account.sync.empty()) {
    if (const absl::Status usable = backend->Usable(nullptr); !usable.ok())
      return Fail(Unavailable(usable.message()));
  }
  const absl::StatusOr<std::shared_ptr<Link>> link =
      backend->Connect({.end = Link::End::kSender,
                        .sync = service_.sync,
                        .local_host = connection_->local().host,
                        .patience = sync.patience()},
                       shared_from_this());
  if (!link.ok()) return Fail(link.status());
  mutex_.Lock();
  link_ = *link;
  mutex_.Unlock();
  (*link)->Start();
}

void SenderSession::Listen() {
  const auto message = std::make_shared<pb::ToSender>();
  ReadMessage(connection_, kMaxPeerMessageBytes, *message,
              AlwaysRun([self = shared_from_this(), message](const absl::Status& read) {
                if (!read.ok()) return self->Abort(ReceiverGone());
                self->Hear(std::move(*message));
                self->Listen();
              }));
}

void SenderSession::Hear(pb::ToSender message) {
  absl::ReleasableMutexLock lock(&mutex_);
  if (ending_) return;
  if (message.has_note()) {
    const std::shared_ptr<Link> link = link_;
    lock.Release();
    return link != nullptr ? link->Hear(message.note()) : void();
  }
  const bool answering = std::exchange(answering_, true);
  ++queries_;
  lock.Release();
  if (answering || message.query().sync() != service_.sync->account.sync)
    return End(pb::Ending::REFUSED,
               absl::PermissionDeniedError("a session takes one query at a time, and only of its own sync."));
  const std::chrono::microseconds timeout(
      std::clamp<int64_t>(message.timeout_micros(), 0, kLongestTimeoutMicros));
  const Time deadline = message.has_timeout_micros() ? Clock::now() + timeout : Time::max();
  const absl::Status started =
      threads_->Start([self = shared_from_this(), query = std::move(*message.mutable_query()),
                       deadline]() mutable { self->Answer(std::move(query), deadline); });
  if (!started.ok()) End(pb::Ending::REFUSED, started);
}

void SenderSession::Answer(pb::PieceQuery query, Time deadline) {
  if (!AwaitLink(INT64_MAX, deadline).ok()) return End(pb::Ending::REFUSED, Timeout(""));
  mutex_.Lock();
  const std::shared_ptr<Link> link = link_;
  mutex_.Unlock();
  const std::shared_ptr<Gpu> gpu = link != nullptr ? link->gpu() : nullptr;
  if (query.has_get()) {
    pb::PieceQuery::Get& get = *query.mutable_get();
    get.set_buffer_bytes(gpu != nullptr ? std::min(get.buffer_bytes(), gpu->unit_bytes()) : 0);
    get.clear_local();
  }
  absl::Status busy = link != nullptr && !query.has_connect() ? link->Busy() : absl::OkStatus();
  const BatchHandler send = [&](pb::PieceBatch&& batch, const Payload& payload) {
    if (link != nullptr && !batch.deliveries().empty()) RETURN_IF_ERROR(busy = link->Busy());
    return Send(batch, payload, link, deadline);
  };
  const absl::Status answered = query.has_connect() || !busy.ok()
                                    ? absl::OkStatus()
                                    : service_.read(query, gpu.get(), {deadline, ended_}, send);
  mutex_.Lock();
  answering_ = false;
  if (!ending_) busy.ok() ? SendEnding(pb::Ending::ANSWERED, answered) : SendEnding(pb::Ending::BUSY, busy);
  // A receiver that has stopped must not keep buffers for ever. Its next query shows that it has had them.
  if (deadline == Time::max()) deadline = Clock::now() + kLinger;
  const bool drained =
      AwaitUntil(mutex_, deadline, [this, query = queries_]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
        return in_flight_ == 0 || ending_ || queries_ != query;
      });
  mutex_.Unlock();
  if (!drained) End(pb::Ending::REFUSED, Timeout(""));
}

absl::Status SenderSession::Send(pb::PieceBatch& batch, Payload payload, const std::shared_ptr<Link>& link,
                                 Time deadline) {
  const Capabilities capabilities = capabilities_.value_or(Capabilities{.encrypts = true});
  if (const absl::Status permitted = service_.sync->Permits(capabilities); !permitted.ok())
    End(pb::Ending::FORBIDDEN, permitted);
  RETURN_IF_ERROR(AwaitLink(capabilities.window - 1, deadline));
  if (payload.device != nullptr) {
    ASSIGN_OR_RETURN(payload.ranges, UsedRanges(batch, payload.device->bytes()));
    if (payload.ranges.empty()) payload.device = nullptr;
  }
  if (!payload.empty() && link == nullptr) return Unavailable("a session with no link cannot carry pieces.");
  if (capabilities.needs_pool && payload.host_bytes > 0 && memory::SharedArenaOf(payload.host) == nullptr)
    RETURN_IF_ERROR(IntoPool(payload, deadline));

  pb::ToReceiver message;
  message.set_host_bytes(payload.host_bytes);
  batch.set_transport(capabilities.transport);
  service_.meter(batch);
  batch.clear_transport();
  // The batch is only lent, as moving it would copy it.
  const bool idle = batch.deliveries().empty() && batch.ByteSizeLong() == 0;
  idle ? void(message.mutable_heartbeat()) : message.unsafe_arena_set_allocated_batch(&batch);
  const absl::Cleanup give_back = [&] { message.unsafe_arena_release_batch(); };
  mutex_.Lock();
  ++in_flight_;
  mutex_.Unlock();
  const auto landed = [weak = weak_from_this()] {
    if (const std::shared_ptr<SenderSession> self = weak.lock()) {
      absl::MutexLock lock(&self->mutex_);
      --self->in_flight_;
    }
  };
  if (payload.empty()) {
    SendMessage(*connection_, message, [landed](const absl::Status&) { landed(); });
  } else {
    SendMessage(*connection_, message);
    link->Move(std::move(payload), landed);
  }
  return absl::OkStatus();
}

absl::Status SenderSession::IntoPool(Payload& payload, Time deadline) {
  BufferPool& pool = service_.sync->outgoing;
  absl::StatusOr<Bytes> buffer = pool.TakeSpare(payload.host_bytes);
  if (*buffer == nullptr) {
    RETURN_IF_ERROR(AwaitLink(0, deadline));
    buffer = pool.Take(payload.host_bytes);
  }
  if (!buffer.ok()) return Fail(buffer.status()), buffer.status();
  std::memcpy(buffer->get(), payload.host.get(), payload.host_bytes);
  payload.host = *std::move(buffer);
  return absl::OkStatus();
}

absl::Status SenderSession::AwaitLink(int64_t most_in_flight, Time deadline) {
  if (deadline == Time::max())
    deadline = Clock::now() + std::max<Duration>(kLongestStall, 3 * service_.sync->patience());
  absl::MutexLock lock(&mutex_);
  const auto over = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return (ready_ && in_flight_ <= most_in_flight) || ending_;
  };
  while (!AwaitUntil(mutex_, std::min(deadline, Clock::now() + kHeartbeat), over)) {
    if (Clock::now() >= deadline) return Timeout("");
    if (std::exchange(beating_, true)) continue;
    pb::ToReceiver heartbeat;
    heartbeat.mutable_heartbeat();
    SendMessage(*connection_, heartbeat, [self = shared_from_this()](const absl::Status&) {
      absl::MutexLock written(&self->mutex_);
      self->beating_ = false;
    });
  }
  return ending_ ? ReceiverGone() : absl::OkStatus();
}

void SenderSession::Tell(std::string note) {
  pb::ToReceiver message;
  message.set_note(std::move(note));
  SendMessage(*connection_, message);
}

void SenderSession::Ready(std::string) {
  absl::MutexLock lock(&mutex_);
  ready_ = true;
}

void SenderSession::SendEnding(pb::Ending::Kind kind, const absl::Status& status) const {
  pb::ToReceiver message;
  message.mutable_ending()->set_kind(kind);
  message.mutable_ending()->set_code(static_cast<int>(status.code()));
  message.mutable_ending()->set_message(Clipped(std::string(status.message()), kMaxHelloBytes));
  SendMessage(*connection_, message);
}

void SenderSession::End(pb::Ending::Kind kind, const absl::Status& cause) {
  absl::MutexLock lock(&mutex_);
  if (std::exchange(ending_, true)) return;
  SendEnding(kind, cause);
  connection_->CloseAt(Clock::now() + kLinger, cause);
  connection_->Post([self = shared_from_this(), cause] { self->Abort(cause); });
}

void SenderSession::Abort(const absl::Status& cause) {
  watches_.clear();
  absl::ReleasableMutexLock lock(&mutex_);
  ending_ = true;
  const std::shared_ptr<Link> link = std::exchange(link_, nullptr);
  lock.Release();
  ended_.Raise(cause);
  if (link != nullptr) link->Abort(cause);
}

}  // namespace weightsync::transport
