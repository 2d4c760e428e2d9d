#include "common/endpoint.h"

#include <arpa/inet.h>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync {

absl::StatusOr<HostPort> HostPort::Parse(const std::string& text) {
  const size_t colon = text.rfind(':');
  HostPort parsed{text.substr(0, colon)};
  if (parsed.host.starts_with('[') && parsed.host.ends_with(']'))
    parsed.host = parsed.host.substr(1, parsed.host.size() - 2);
  if (colon == std::string::npos || parsed.host.empty() ||
      parsed.host.find_first_of("/?#@[] ") != std::string::npos ||
      !absl::SimpleAtoi(text.substr(colon + 1), &parsed.port) || parsed.port < 0 || parsed.port > 65535) {
    return SpecError(Quoted(text), " is not an address of the form host:port.");
  }
  return parsed;
}

std::string NamedAddress(const std::string& node, const std::string& host_port) {
  return node.empty() ? host_port : node + "@" + host_port;
}

std::string HostPortOf(const std::string& address) { return address.substr(address.find('@') + 1); }

std::string NodeOf(const std::string& address) { return address.substr(0, address.find('@')); }

absl::Status CannotListen(const HostPort& address, const char* flag) {
  return Unavailable("cannot listen on ", address.ToString(), " (", flag,
                     "): the port is taken, or the host is not this machine.");
}

bool HostPort::loopback() const {
  in_addr v4{};
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  return host == "localhost" || host == "::1";
}

std::string HostPort::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port) : absl::StrCat(host, ":", port);
}

}  // namespace weightsync
