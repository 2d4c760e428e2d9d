#include "agent/transport/tcp/tcp_sender.h"

#include "agent/transport/net/channel.h"
#include "common/status.h"

namespace weightsync::transport {

// More than two jumbo frames.
constexpr size_t kPaddingBytes = 24 << 10;

void TcpSender::Start() {
  mutex_.Lock();
  const std::shared_ptr<LinkOwner> owner = owner_;
  mutex_.Unlock();
  if (owner != nullptr) owner->Tell(offer_);
}

void TcpSender::Hear(std::string_view) { Fail(Unavailable("it sent a note that TCP has no use for.")); }

absl::Status TcpSender::Join(const std::shared_ptr<Connection>& connection) {
  absl::ReleasableMutexLock lock(&mutex_);
  if (owner_ == nullptr) return Unavailable("that link has ended.");
  // A receiver that gives its routes up dials as many again.
  if (connections_.size() >= 2 * kMostTcpConnections)
    return Unavailable("a link takes at most ", kMostTcpConnections, " connections.");
  connections_.push_back(connection);
  pb::TcpWelcome welcome;
  welcome.mutable_padding()->resize(kPaddingBytes);
  SendMessage(*connection, welcome);
  const auto byte = std::make_shared<std::byte>();
  connection->Read({byte.get(), 1}, [self = shared_from_this(), connection, byte](const absl::Status& read) {
    if (read.ok()) self->Use(connection);
  });
  return absl::OkStatus();
}

void TcpSender::Use(const std::shared_ptr<Connection>& connection) {
  connection->CloseAt(Time::max(), absl::OkStatus());
  // The receiver sends nothing more, so this only sees the connection end.
  const auto stray = std::make_shared<std::byte>();
  connection->Read({stray.get(), 1}, [self = shared_from_this(), stray](const absl::Status& read) {
    self->Fail(read.ok() ? Unavailable("it sent bytes the wrong way.") : read);
  });
  absl::ReleasableMutexLock lock(&mutex_);
  if (owner_ == nullptr) return;
  idle_.push_back(connection);
  Dispatch();
  const std::shared_ptr<LinkOwner> owner = owner_;
  lock.Release();
  owner->Ready("TCP");
}

void TcpSender::Move(Payload payload, Done done) {
  const int64_t bytes = payload.host_bytes;
  const auto sending =
      std::make_shared<Sending>(Sending{std::move(payload), std::move(done), Slice::Count(bytes)});
  absl::MutexLock lock(&mutex_);
  if (owner_ == nullptr) return;
  for (int64_t i = 0; i < Slice::Count(bytes); ++i)
    queued_.emplace_back(Slice::Of(moves_, bytes, i), sending);
  ++moves_;
  Dispatch();
}

void TcpSender::Dispatch() {
  for (; !idle_.empty() && !queued_.empty(); idle_.pop_front(), queued_.pop_front()) {
    const std::shared_ptr<Connection>& connection = idle_.front();
    const Slice& slice = queued_.front().first;
    const std::shared_ptr<Sending>& sending = queued_.front().second;
    connection->Write({reinterpret_cast<const char*>(&slice), sizeof(slice)},
                      {sending->payload.host.get() + slice.offset, slice.bytes},
                      [self = shared_from_this(), connection, sending](const absl::Status& written) {
                        written.ok() ? self->Written(connection, *sending) : self->Fail(written);
                      });
  }
}

void TcpSender::Written(const std::shared_ptr<Connection>& connection, Sending& sending) {
  absl::ReleasableMutexLock lock(&mutex_);
  if (owner_ == nullptr) return;
  idle_.push_back(connection);
  Dispatch();
  if (--sending.unwritten > 0) return;
  lock.Release();
  sending.payload = {};
  sending.done();
}

void TcpSender::Fail(const absl::Status& cause) {
  mutex_.Lock();
  const std::shared_ptr<LinkOwner> owner = owner_;
  mutex_.Unlock();
  if (owner != nullptr) owner->Fail(cause);
}

void TcpSender::Abort(const absl::Status& cause) {
  std::shared_ptr<LinkOwner> owner;
  decltype(queued_) dropped;
  absl::MutexLock lock(&mutex_);
  owner.swap(owner_);
  dropped.swap(queued_);
  idle_.clear();
  for (const std::shared_ptr<Connection>& connection : std::exchange(connections_, {}))
    connection->Close(cause);
}

}  // namespace weightsync::transport
