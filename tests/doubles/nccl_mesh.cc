#include "tests/doubles/nccl_mesh.h"

#include <nccl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cstdio>

#include "tests/doubles/control.h"

namespace cuda_double {
namespace {

constexpr int kRetryMilliseconds = 2;

sockaddr_un NameOf(uint64_t token, int rank) {
  sockaddr_un name{AF_UNIX};
  std::snprintf(name.sun_path + 1, sizeof(name.sun_path) - 1, "nccl-double-%" PRIx64 "-%d", token, rank);
  return name;
}

int NewSocket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

template <typename Transfer>
void TransferAll(uint64_t bytes, const Transfer& transfer) {
  for (uint64_t done = 0; done < bytes;) {
    const ssize_t moved = transfer(done);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) throw Refusal{ncclRemoteError};
    done += moved;
  }
}

void WriteAll(int socket, const void* data, uint64_t bytes) {
  TransferAll(bytes, [&](uint64_t done) {
    return send(socket, static_cast<const char*>(data) + done, bytes - done, MSG_NOSIGNAL);
  });
}

void ReadAll(int socket, void* data, uint64_t bytes) {
  TransferAll(bytes, [&](uint64_t done) {
    return recv(socket, static_cast<char*>(data) + done, bytes - done, MSG_WAITALL);
  });
}

void AgreeOnSize(int socket, uint64_t bytes) {
  WriteAll(socket, &bytes, sizeof(bytes));
  uint64_t theirs = 0;
  ReadAll(socket, &theirs, sizeof(theirs));
  Require(theirs == bytes, ncclInvalidUsage, "a send and its receive differ in size");
}

}  // namespace

Mesh::~Mesh() {
  for (const int socket : sockets_) close(socket);
}

int Mesh::Keep(int socket) {
  if (socket < 0) throw Refusal{ncclSystemError};
  const std::lock_guard lock(mutex_);
  sockets_.push_back(socket);
  if (closed_) throw Refusal{ncclRemoteError};
  return socket;
}

void Mesh::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  for (const int socket : sockets_) shutdown(socket, SHUT_RDWR);
}

int Mesh::Connect(int rank) {
  const sockaddr_un name = NameOf(token_, rank);
  const int socket = Keep(NewSocket());
  while (connect(socket, reinterpret_cast<const sockaddr*>(&name), sizeof(name)) != 0) {
    if (closed_) throw Refusal{ncclRemoteError};
    usleep(1000 * kRetryMilliseconds);
  }
  return socket;
}

void Mesh::Join() {
  const sockaddr_un name = NameOf(token_, self_.rank);
  const int listener = Keep(NewSocket());
  Require(bind(listener, reinterpret_cast<const sockaddr*>(&name), sizeof(name)) == 0, ncclInvalidUsage,
          "this id and rank are in use already");
  if (listen(listener, self_.ranks) != 0) throw Refusal{ncclSystemError};
  for (int rank = 0; rank < self_.ranks; ++rank) {
    to_[rank] = Connect(rank);
    WriteAll(to_[rank], &self_, sizeof(self_));
  }
  for (int accepted = 0; accepted < self_.ranks;) {
    if (closed_) throw Refusal{ncclRemoteError};
    pollfd waiting{listener, POLLIN, 0};
    if (poll(&waiting, 1, kRetryMilliseconds) <= 0) continue;
    const int socket = Keep(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    Member peer{};
    ReadAll(socket, &peer, sizeof(peer));
    Require(peer.ranks == self_.ranks, ncclInvalidUsage, "the ranks disagree on how many they are");
    Require(peer.rank == self_.rank || peer.device != self_.device || peer.host != self_.host,
            ncclInvalidUsage, "two ranks are on one device");
    from_[peer.rank] = socket;
    ++accepted;
  }
}

void Mesh::Send(int peer, const std::byte* data, uint64_t bytes) {
  AgreeOnSize(to_[peer], bytes);
  WriteAll(to_[peer], data, bytes);
}

void Mesh::Receive(int peer, std::byte* data, uint64_t bytes) {
  AgreeOnSize(from_[peer], bytes);
  ReadAll(from_[peer], data, bytes);
}

}  // namespace cuda_double
