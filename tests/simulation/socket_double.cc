#include "tests/simulation/socket_double.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <map>

#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

// Above any real one, so that closing it does nothing.
int last_descriptor = 1 << 30;
std::map<int, SocketDouble*> open_sockets;

SocketDouble* FindSocket(int descriptor) {
  const auto found = open_sockets.find(descriptor);
  return found == open_sockets.end() ? nullptr : found->second;
}

}  // namespace

SocketDouble::SocketDouble() : descriptor_(++last_descriptor) { open_sockets[descriptor_] = this; }

SocketDouble::~SocketDouble() {
  open_sockets.erase(descriptor_);
  memories_.erase(list::kHostWindow);
  while (!memories_.empty()) Unmap(memories_.begin()->first);
}

void SocketDouble::Unmap(uint32_t memory) {
  munmap(memories_.at(memory).data, memories_.at(memory).bytes);
  memories_.erase(memory);
}

void SocketDouble::Shutdown(bool both_ways) {
  to_agent_closed_ = true;
  to_rank_closed_ |= both_ways;
  for_agent_.Notify();
  for_rank_.Notify();
}

void SocketDouble::Send(const pb::ToAgent& message) {
  if (to_agent_closed_) return;
  const auto length = static_cast<uint32_t>(message.ByteSizeLong());
  to_agent_.append(reinterpret_cast<const char*>(&length), sizeof(length));
  message.AppendToString(&to_agent_);
  for_agent_.Notify();
}

bool SocketDouble::AwaitMessage(Time deadline) {
  while (for_rank_.Await([this] { return !to_rank_.empty() || to_rank_closed_; }, deadline)) {
    if (to_rank_.empty() || !(to_rank_.front().has_share() || to_rank_.front().has_unshare())) return true;
    for (const uint32_t memory : to_rank_.front().unshare().memories()) Unmap(memory);
    to_rank_.pop_front();
  }
  return false;
}

std::optional<pb::ToRank> SocketDouble::Receive(Time deadline) {
  if (!AwaitMessage(deadline) || to_rank_.empty()) return std::nullopt;
  pb::ToRank message = std::move(to_rank_.front());
  to_rank_.pop_front();
  return message;
}

bool SocketDouble::AwaitBytes(Time deadline) {
  return for_agent_.Await([this] { return !to_agent_.empty() || to_agent_closed_; }, deadline);
}

size_t SocketDouble::Read(void* buffer, size_t bytes) {
  AwaitBytes(Time::max());
  bytes = to_agent_.copy(static_cast<char*>(buffer), bytes);
  to_agent_.erase(0, bytes);
  return bytes;
}

bool SocketDouble::Write(std::string_view bytes, std::optional<int> file) {
  if (to_rank_closed_) return false;
  bytes.remove_prefix(sizeof(uint32_t));
  Require(to_rank_.emplace_back().ParseFromArray(bytes.data(), static_cast<int>(bytes.size())),
          "the agent sent a rank a malformed message.");
  if (const pb::Share& share = to_rank_.back().share(); file && to_rank_.back().has_share()) {
    void* const data =
        mmap(nullptr, share.bytes(), PROT_READ | (share.writable() ? PROT_WRITE : 0), MAP_SHARED, *file, 0);
    Require(data != MAP_FAILED, "a rank cannot map an arena that it was given.");
    memories_[share.memory()] = {static_cast<std::byte*>(data), share.bytes(), share.writable()};
  } else if (file) {
    window_ = Slots::Map(*file);
    memories_[list::kHostWindow] = {window_->slots.front().data(), sizeof(Slots), true};
  }
  for_rank_.Notify();
  return true;
}

// The linker's --wrap sends the product's calls here.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

int __wrap_poll(pollfd* entry, nfds_t, int milliseconds) {
  if (entry->events == POLLRDHUP) return FindSocket(entry->fd)->closed_to_agent() ? 1 : 0;
  return FindSocket(entry->fd)->AwaitBytes(Now() + std::chrono::milliseconds(milliseconds)) ? 1 : 0;
}

ssize_t __wrap_recv(int descriptor, void* buffer, size_t bytes, int) {
  return static_cast<ssize_t>(FindSocket(descriptor)->Read(buffer, bytes));
}

ssize_t __wrap_sendmsg(int descriptor, const msghdr* header, int) {
  std::optional<int> file;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(header))
    std::memcpy(&file.emplace(), CMSG_DATA(rights), sizeof(int));
  const std::string_view bytes(static_cast<const char*>(header->msg_iov->iov_base), header->msg_iov->iov_len);
  SocketDouble* socket = FindSocket(descriptor);
  if (socket != nullptr && socket->Write(bytes, file)) return std::ssize(bytes);
  errno = EPIPE;
  return -1;
}

int __wrap_shutdown(int descriptor, int how) {
  if (SocketDouble* socket = FindSocket(descriptor)) socket->Shutdown(how == SHUT_RDWR);
  return 0;
}
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace weightsync::simulation
