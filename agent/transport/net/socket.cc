#include "agent/transport/net/socket.h"

#include <sys/socket.h>

#include "common/status.h"

namespace weightsync::transport {
namespace {

class Plain final : public Socket {
 public:
  explicit Plain(int descriptor) : descriptor_(descriptor) {}

  absl::StatusOr<Progress> Read(std::span<std::byte> into) override {
    return Outcome(recv(descriptor_, into.data(), into.size(), 0), into.size(), Progress::Awaits::kReadable);
  }

  absl::StatusOr<Progress> Write(std::span<const std::byte> head, std::span<const std::byte> body) override {
    iovec parts[] = {{const_cast<std::byte*>(head.data()), head.size()},
                     {const_cast<std::byte*>(body.data()), body.size()}};
    const msghdr message{.msg_iov = parts, .msg_iovlen = std::size(parts)};
    return Outcome(sendmsg(descriptor_, &message, MSG_NOSIGNAL), head.size() + body.size(),
                   Progress::Awaits::kWritable);
  }

 private:
  // After a short count the next call would only fail, so it is spared.
  static absl::StatusOr<Progress> Outcome(ssize_t moved, size_t wanted, Progress::Awaits awaits) {
    if (moved > 0)
      return Progress{static_cast<size_t>(moved),
                      std::cmp_less(moved, wanted) ? awaits : Progress::Awaits::kNothing};
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return Progress{0, awaits};
    return SocketError(moved == 0 ? 0 : errno);
  }

  const int descriptor_;
};

}  // namespace

std::unique_ptr<Socket> PlainSocket(int descriptor) { return std::make_unique<Plain>(descriptor); }

absl::Status SocketError(int number) {
  if (number == 0 || number == EPIPE || number == ECONNRESET) return Unavailable("it closed the connection.");
  if (number == ECONNREFUSED) return Unavailable("nothing listens there.");
  return Unavailable("the connection failed: ", ErrnoText(number), ".");
}

}  // namespace weightsync::transport
