// Who is at the other end of a TCP connection on this machine. The kernel knows, so no secret is needed.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "common/descriptor.h"
#include "common/endpoint.h"

namespace weightsync {

struct TcpSocket {
  bool operator==(const TcpSocket&) const = default;

  uid_t user;
  uint64_t inode;
};

// The open socket at `local` that is connected to `remote` or, if that has port 0, that listens. The hosts
// are numeric.
std::optional<TcpSocket> FindSocket(const HostPort& local, const HostPort& remote);
// FindSocket's two ways. The second reads every socket, and is for kernels that lack the first, as gVisor
// does.
std::optional<TcpSocket> FindByNetlink(const HostPort& local, const HostPort& remote);
std::optional<TcpSocket> FindInProc(const HostPort& local, const HostPort& remote);

// Fails with kPermissionDenied unless this process's user made the connection from `caller` to `own`. `deed`
// is what the caller asked to do.
absl::Status RequireOwner(const HostPort& caller, const HostPort& own, const char* deed);

struct TcpConnection {
  Descriptor socket;
  HostPort local;
  HostPort remote;
};

// Connects only to a listener of this process's user. The socket does not block.
absl::StatusOr<TcpConnection> ConnectToOwner(const HostPort& address);

}  // namespace weightsync
