#include "common/loopback.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>

#include <array>
#include <cstring>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/status.h"

namespace weightsync {
namespace {

// As the kernel stores it. IPv4 takes the first word.
using IpWords = std::array<uint32_t, 4>;

int FamilyOf(const HostPort& address) { return absl::StrContains(address.host, ':') ? AF_INET6 : AF_INET; }

IpWords WordsOf(const HostPort& address) {
  IpWords words{};
  inet_pton(FamilyOf(address), address.host.c_str(), words.data());
  return words;
}

int StateFor(const HostPort& remote) { return remote.port == 0 ? TCP_LISTEN : TCP_ESTABLISHED; }

HostPort InFamily(const HostPort& address, int family) {
  if (address.host != "localhost") return address;
  return {family == AF_INET ? "127.0.0.1" : "::1", address.port};
}

// Whether a column of /proc/net/tcp or tcp6 shows this address. An IPv6 socket may have an IPv4 one.
bool Shows(absl::string_view column, const HostPort& address) {
  const auto [a, b, c, d] = WordsOf(address);
  if (FamilyOf(address) == AF_INET6)
    return column == absl::StrFormat("%08X%08X%08X%08X:%04X", a, b, c, d, address.port);
  return column == absl::StrFormat("%08X:%04X", a, address.port) ||
         column == absl::StrFormat("%016X%08X%08X:%04X", 0, htonl(0xFFFF), a, address.port);
}

absl::StatusOr<TcpConnection> Connect(const HostPort& remote) {
  const IpWords words = WordsOf(remote);
  sockaddr_in v4{.sin_family = AF_INET, .sin_port = htons(remote.port), .sin_addr = {words[0]}};
  sockaddr_in6 v6{.sin6_family = AF_INET6, .sin6_port = htons(remote.port)};
  std::memcpy(&v6.sin6_addr, words.data(), sizeof(words));
  const int family = FamilyOf(remote);
  sockaddr* address = family == AF_INET ? reinterpret_cast<sockaddr*>(&v4) : reinterpret_cast<sockaddr*>(&v6);
  socklen_t size = family == AF_INET ? sizeof(v4) : sizeof(v6);

  Descriptor opened(socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int fd = opened.get();
  const int yes = 1;
  const timeval patience{.tv_sec = 1};  // On loopback, only a full backlog makes it wait.
  if (!opened.valid() || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof(yes)) != 0 ||
      setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience)) != 0 ||
      connect(fd, address, size) != 0 || getsockname(fd, address, &size) != 0 ||
      fcntl(fd, F_SETFL, O_NONBLOCK) != 0) {
    return Unavailable("cannot connect: ", ErrnoText(errno), ".");
  }
  char host[INET6_ADDRSTRLEN] = "";
  inet_ntop(family, family == AF_INET ? static_cast<void*>(&v4.sin_addr) : &v6.sin6_addr, host, sizeof(host));
  return TcpConnection{
      std::move(opened), {host, ntohs(family == AF_INET ? v4.sin_port : v6.sin6_port)}, remote};
}

}  // namespace

std::optional<TcpSocket> FindByNetlink(const HostPort& local, const HostPort& remote) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{};
  request.header = {sizeof(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST};
  request.body.sdiag_family = FamilyOf(local);
  request.body.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = request.body.id;
  id.idiag_sport = htons(local.port);
  id.idiag_dport = htons(remote.port);
  std::ranges::copy(WordsOf(local), id.idiag_src);
  std::ranges::copy(WordsOf(remote), id.idiag_dst);
  std::ranges::fill(id.idiag_cookie, INET_DIAG_NOCOOKIE);

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } answer{};
  const Descriptor kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (!kernel.valid() || send(kernel.get(), &request, sizeof(request), 0) < 0 ||
      recv(kernel.get(), &answer, sizeof(answer), MSG_DONTWAIT) != sizeof(answer) ||
      answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    return std::nullopt;
  }
  // A socket that has been closed has no inode, and may be said to be root's.
  if (answer.body.idiag_state != StateFor(remote) || answer.body.idiag_inode == 0) return std::nullopt;
  return TcpSocket{answer.body.idiag_uid, answer.body.idiag_inode};
}

std::optional<TcpSocket> FindInProc(const HostPort& local, const HostPort& remote) {
  enum Column { kLocal = 1, kRemote = 2, kState = 3, kUser = 7, kInode = 9 };
  const std::string state = absl::StrFormat("%02X", StateFor(remote));
  const std::string port = absl::StrFormat(":%04X ", local.port);
  std::optional<TcpSocket> wildcard;
  for (const char* path : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    std::ifstream table(path);
    for (std::string line; std::getline(table, line);) {
      if (!absl::StrContains(line, port)) continue;
      const std::vector<absl::string_view> row = absl::StrSplit(line, ' ', absl::SkipEmpty());
      TcpSocket found{};
      if (row.size() <= kInode || row[kState] != state || !absl::SimpleAtoi(row[kUser], &found.user) ||
          !absl::SimpleAtoi(row[kInode], &found.inode) || found.inode == 0) {
        continue;
      }
      if (Shows(row[kLocal], local) && (remote.port == 0 || Shows(row[kRemote], remote))) return found;
      const bool everywhere = Shows(row[kLocal], {"::", local.port}) ||
                              (FamilyOf(local) == AF_INET && Shows(row[kLocal], {"0.0.0.0", local.port}));
      if (remote.port == 0 && everywhere && !wildcard) wildcard = found;
    }
  }
  return wildcard;
}

std::optional<TcpSocket> FindSocket(const HostPort& local, const HostPort& remote) {
  const std::optional<TcpSocket> found = FindByNetlink(local, remote);
  return found ? found : FindInProc(local, remote);
}

absl::Status RequireOwner(const HostPort& caller, const HostPort& own, const char* deed) {
  const std::optional<TcpSocket> found = FindSocket(caller, InFamily(own, FamilyOf(caller)));
  if (found && found->user == geteuid()) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat(
      "without TLS only its owner, user ", geteuid(), ", may ", deed, ", and the caller is ",
      found ? absl::StrCat("user ", found->user) : "unknown",
      ". Run as the owner, or start the agent with --tls-dir or, to let everyone in, --plaintext."));
}

absl::StatusOr<TcpConnection> ConnectToOwner(const HostPort& address) {
  if (!address.loopback())
    return Unavailable("it is not on loopback, and this agent has neither --tls-dir nor --plaintext.");
  absl::Status failure = Unavailable("nothing listens there.");
  for (const int family : {AF_INET, AF_INET6}) {
    const HostPort remote = InFamily(address, family);
    const std::optional<TcpSocket> listener =
        FamilyOf(remote) == family ? FindSocket(remote, {}) : std::nullopt;
    if (!listener) continue;
    if (listener->user != geteuid()) {
      failure =
          Unavailable("the port belongs to user ", listener->user, ". Without --tls-dir or --plaintext, ",
                      "an agent talks only to those of its own user, ", geteuid(), ".");
      continue;
    }
    absl::StatusOr<TcpConnection> connection = Connect(remote);
    // The port may have changed hands meanwhile.
    if (FindSocket(remote, {}) == listener) return connection;
  }
  return failure;
}

}  // namespace weightsync
