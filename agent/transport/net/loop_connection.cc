#include "agent/transport/net/loop_connection.h"

#include <asio/ip/tcp.hpp>

#include "common/status.h"

namespace weightsync::transport {

HostPort AddressOf(int descriptor, decltype(getsockname)* ask) {
  asio::ip::tcp::endpoint end;
  auto size = static_cast<socklen_t>(end.capacity());
  if (ask(descriptor, end.data(), &size) != 0) return {};
  asio::ip::address address = end.address();
  if (address.is_v6() && address.to_v6().is_v4_mapped())
    address = asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6());
  return {address.to_string(), end.port()};
}

void LoopConnection::Write(std::string head, std::span<const std::byte> body, Done done) {
  loop_->Post(
      [self = shared_from_this(), writing = Writing{std::move(head), body, std::move(done)}]() mutable {
        if (!self->status_.ok()) return writing.done ? writing.done(self->status_) : void();
        self->writes_.push_back(std::move(writing));
        if (self->ready_ && self->writes_.size() == 1) self->PumpWrites();
      });
}

void LoopConnection::Read(std::span<std::byte> into, Done done) {
  loop_->Post([self = shared_from_this(), reading = Reading{into, std::move(done)}]() mutable {
    if (!self->status_.ok()) return reading.done(self->status_);
    self->read_ = std::move(reading);
    if (self->ready_) self->PumpRead();
  });
}

void LoopConnection::Close(const absl::Status& cause) {
  loop_->Post([self = shared_from_this(), cause] { self->Shut(cause); });
}

void LoopConnection::CloseAt(Time deadline, const absl::Status& cause) {
  loop_->Post([self = shared_from_this(), deadline, cause] {
    self->timer_.expires_at(deadline);
    if (deadline == Time::max() || !self->status_.ok()) return;
    self->timer_.async_wait([self, cause](const asio::error_code&) {
      if (Clock::now() >= self->timer_.expiry()) self->Shut(cause);
    });
  });
}

HostPort LoopConnection::local() const {
  absl::MutexLock lock(&mutex_);
  return local_;
}

void LoopConnection::Shut(const absl::Status& cause) {
  const std::shared_ptr<LoopConnection> self = shared_from_this();
  loop_->open.erase(self);
  if (!status_.ok()) return;
  status_ = cause;
  socket_ = nullptr;
  asio::error_code ignored;
  descriptor_.close(ignored);
  timer_.expires_at(Time::max());
  if (const std::optional<Reading> reading = std::exchange(read_, std::nullopt)) reading->done(cause);
  for (const Writing& writing : std::exchange(writes_, {})) {
    if (writing.done) writing.done(cause);
  }
}

bool LoopConnection::Attach(Descriptor socket) {
  if (!status_.ok()) return false;
  asio::error_code error;
  descriptor_.close(error);
  if (descriptor_.assign(socket.get(), error)) return Shut(SocketError(error.value())), false;
  socket.release();
  return true;
}

Descriptor LoopConnection::Detach() {
  Descriptor socket(descriptor_.release());
  Shut(absl::CancelledError());
  return socket;
}

void LoopConnection::Await(Progress::Awaits event, std::function<void()> next) {
  const auto wait = event == Progress::Awaits::kReadable ? asio::posix::descriptor_base::wait_read
                                                         : asio::posix::descriptor_base::wait_write;
  descriptor_.async_wait(wait, [self = shared_from_this(), next = std::move(next)](const asio::error_code&) {
    if (self->status_.ok()) next();
  });
}

void LoopConnection::Secure(std::unique_ptr<Socket> socket, const Done& next) {
  socket_ = std::move(socket);
  mutex_.Lock();
  local_ = AddressOf(descriptor(), getsockname);
  mutex_.Unlock();
  Handshake(next);
}

void LoopConnection::Handshake(const Done& next) {
  const absl::StatusOr<Progress> progress = socket_->Handshake();
  if (!progress.ok()) return next(progress.status()), Shut(progress.status());
  if (progress->awaits != Progress::Awaits::kNothing)
    return Await(progress->awaits, [this, next] { Handshake(next); });
  next(socket_->RequireAgent());
  ready_ = true;
  PumpWrites();
  PumpRead();
}

void LoopConnection::PumpWrites() {
  while (!writes_.empty()) {
    Writing& writing = writes_.front();
    const size_t of_head = std::min(writing.written, writing.head.size());
    const absl::StatusOr<Progress> progress =
        socket_->Write(std::as_bytes(std::span(writing.head)).subspan(of_head),
                       writing.body.subspan(writing.written - of_head));
    if (!progress.ok()) return Shut(progress.status());
    writing.written += progress->bytes;
    if (progress->awaits != Progress::Awaits::kNothing)
      return Await(progress->awaits, [this] { PumpWrites(); });
    if (writing.written < writing.head.size() + writing.body.size()) continue;
    const Done done = std::move(writing.done);
    writes_.pop_front();
    if (done) done(absl::OkStatus());
  }
}

void LoopConnection::PumpRead() {
  if (!read_) return;
  while (!read_->rest.empty()) {
    const absl::StatusOr<Progress> progress = socket_->Read(read_->rest);
    if (!progress.ok()) return Shut(progress.status());
    read_->rest = read_->rest.subspan(progress->bytes);
    if (progress->awaits != Progress::Awaits::kNothing)
      return Await(progress->awaits, [this] { PumpRead(); });
  }
  const Done done = std::move(read_->done);
  read_.reset();
  done(absl::OkStatus());
}

}  // namespace weightsync::transport
