#pragma once

#include <memory>
#include <span>

#include "absl/status/statusor.h"

namespace weightsync::transport {

// How far a call on a socket that does not block has come.
struct Progress {
  enum class Awaits { kNothing, kReadable, kWritable };

  size_t bytes = 0;
  Awaits awaits = Awaits::kNothing;
};

// The bytes of a connected socket, in the clear or by TLS. It does not own the descriptor. Not thread-safe.
class Socket {
 public:
  virtual ~Socket() = default;

  virtual absl::StatusOr<Progress> Handshake() { return Progress(); }
  // After the handshake: fails with kPermissionDenied if the other end has a certificate that is not an
  // agent's.
  virtual absl::Status RequireAgent() const { return absl::OkStatus(); }
  virtual absl::StatusOr<Progress> Read(std::span<std::byte> into) = 0;
  // After a wait, it must be given the same bytes, less those that it has taken.
  virtual absl::StatusOr<Progress> Write(std::span<const std::byte> head,
                                         std::span<const std::byte> body) = 0;
};

std::unique_ptr<Socket> PlainSocket(int descriptor);

// For errno, or for zero at the end of the stream.
absl::Status SocketError(int number);

}  // namespace weightsync::transport
