#include "agent/window/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::window {
namespace {

static_assert(std::endian::native == std::endian::little);

// How long a message may stand still half-way, in either direction.
constexpr std::chrono::seconds kStall(5);
constexpr size_t kPrefix = sizeof(uint32_t);

bool Readable(int fd, Time deadline) {
  pollfd entry{fd, POLLIN, 0};
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  return poll(&entry, 1, static_cast<int>(std::max<int64_t>(0, left.count()))) != 0;
}

}  // namespace

Channel::Channel(Descriptor socket) : socket_(std::move(socket)) {
  const timeval stall{kStall.count(), 0};
  setsockopt(socket_.get(), SOL_SOCKET, SO_SNDTIMEO, &stall, sizeof(stall));
}

// The buffer grows only as bytes arrive, so a false length costs no memory.
absl::Status Channel::Fill(size_t bytes, Time deadline) {
  std::array<char, 64 << 10> chunk;
  while (received_.size() < bytes) {
    const bool begun = !received_.empty();
    if (begun) deadline = Clock::now() + kStall;
    const bool silent = deadline != Time::max() && !Readable(socket_.get(), deadline);
    const ssize_t got = silent ? 0 : recv(socket_.get(), chunk.data(), chunk.size(), 0);
    if (got > 0) {
      received_.append(chunk.data(), got);
    } else if (got < 0 && errno == EINTR) {
      continue;
    } else if (begun) {
      return Unavailable("a message from the client was truncated after ", received_.size(), " of ", bytes,
                         " bytes.");
    } else {
      return silent ? Timeout("the client connected and did not go on to join.")
                    : absl::CancelledError("the client closed its connection.");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<pb::ToAgent> Channel::Receive(Time deadline, int64_t max_bytes) {
  RETURN_IF_ERROR(Fill(kPrefix, deadline));
  uint32_t length = 0;
  std::memcpy(&length, received_.data(), kPrefix);
  if (length > max_bytes) {
    return Unavailable("a message from the client is oversized: it has ", HumanBytes(length),
                       ", and the limit is ", HumanBytes(max_bytes), " (", length, " and ", max_bytes,
                       " bytes).");
  }
  RETURN_IF_ERROR(Fill(kPrefix + length, deadline));
  RETURN_IF_ERROR(CheckMessageLimits(std::string_view(received_).substr(kPrefix, length)));
  pb::ToAgent message;
  const bool parsed = message.ParseFromArray(received_.data() + kPrefix, static_cast<int>(length));
  received_.erase(0, kPrefix + length);
  if (length > (1 << 16)) received_.shrink_to_fit();
  if (!parsed) return MalformedMessage();
  return message;
}

void Channel::Send(const pb::ToRank& message, int descriptor) {
  const auto length = static_cast<uint32_t>(message.ByteSizeLong());
  std::string bytes(reinterpret_cast<const char*>(&length), kPrefix);
  message.AppendToString(&bytes);

  iovec rest{bytes.data(), bytes.size()};
  msghdr header{.msg_iov = &rest, .msg_iovlen = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  if (descriptor >= 0) {
    header.msg_control = control.data();
    header.msg_controllen = control.size();
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    *rights = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(int));
  }
  absl::MutexLock lock(&send_mutex_);
  while (rest.iov_len > 0) {
    const ssize_t sent = sendmsg(socket_.get(), &header, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return Shutdown();
    rest = {static_cast<char*>(rest.iov_base) + sent, rest.iov_len - sent};
    header.msg_controllen = 0;
  }
}

void Channel::SendFailure(const absl::Status& status, const pb::CheckReport* check) {
  pb::ToRank message;
  *message.mutable_failure() = ToFailure(status);
  if (check != nullptr) *message.mutable_failure()->mutable_check() = *check;
  Send(message);
}

bool Channel::HungUp() const {
  pollfd entry{socket_.get(), POLLRDHUP, 0};
  return poll(&entry, 1, 0) > 0;
}

void Channel::StopReceiving() { shutdown(socket_.get(), SHUT_RD); }

void Channel::Shutdown() { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace weightsync::window
