#include "agent/transport/net/interfaces.h"

#include <arpa/inet.h>
#include <fnmatch.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <span>

#include "absl/strings/match.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::transport {
namespace {

std::span<const uint8_t> AddressBytes(const sockaddr* address) {
  if (address->sa_family == AF_INET)
    return {reinterpret_cast<const uint8_t*>(&reinterpret_cast<const sockaddr_in*>(address)->sin_addr), 4};
  return reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr.s6_addr;
}

std::string TextOf(const sockaddr* address) {
  char text[INET6_ADDRSTRLEN] = "";
  inet_ntop(address->sa_family, AddressBytes(address).data(), text, sizeof(text));
  return text;
}

}  // namespace

bool Interface::Reaches(const std::string& other) const {
  const int family = absl::StrContains(address, ':') ? AF_INET6 : AF_INET;
  std::array<uint8_t, 16> ours{};
  std::array<uint8_t, 16> theirs{};
  if (inet_pton(family, address.c_str(), ours.data()) != 1 ||
      inet_pton(family, other.c_str(), theirs.data()) != 1)
    return false;
  for (int bit = 0; bit < prefix; ++bit) {
    if (((ours[bit / 8] ^ theirs[bit / 8]) & 0x80 >> bit % 8) != 0) return false;
  }
  return true;
}

bool Interface::IsCoveredBy(const std::string& host) const {
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, nullptr, &first) != 0) return false;
  bool covered = false;
  for (const addrinfo* each = first; each != nullptr; each = each->ai_next) {
    const std::string text = TextOf(each->ai_addr);
    covered |= text == address || text == "0.0.0.0" || text == "::";
  }
  freeaddrinfo(first);
  return covered;
}

std::vector<Interface> ListInterfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  std::map<std::string, Interface> by_name;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
      if (each->ifa_addr == nullptr || each->ifa_addr->sa_family != family || (each->ifa_flags & IFF_UP) == 0)
        continue;
      if (family == AF_INET6 &&
          IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6*>(each->ifa_addr)->sin6_addr))
        continue;
      Interface found{each->ifa_name, TextOf(each->ifa_addr)};
      for (const uint8_t byte : AddressBytes(each->ifa_netmask)) found.prefix += std::popcount(byte);
      by_name.try_emplace(each->ifa_name, found);
    }
  }
  freeifaddrs(first);
  std::vector<Interface> interfaces;
  interfaces.reserve(by_name.size());
  for (const auto& [name, found] : by_name) interfaces.push_back(found);
  return interfaces;
}

absl::StatusOr<std::vector<Interface>> ChooseInterfaces(const std::vector<std::string>& patterns) {
  const auto matches = [](const std::string& pattern, const Interface& each) {
    return fnmatch(pattern.c_str(), each.name.c_str(), 0) == 0;
  };
  std::vector<Interface> interfaces = ListInterfaces();
  for (const std::string& pattern : patterns) {
    if (std::ranges::any_of(interfaces, [&](const Interface& each) { return matches(pattern, each); }))
      continue;
    std::vector<std::string> names;
    names.reserve(interfaces.size());
    for (const Interface& each : interfaces) names.push_back(each.name);
    return SpecError(Quoted(pattern),
                     " matches no interface that is up and has an address. This machine has ",
                     names.empty() ? "none" : Listed(names), ".");
  }
  std::erase_if(interfaces, [&](const Interface& each) {
    return std::ranges::none_of(patterns, [&](const std::string& pattern) { return matches(pattern, each); });
  });
  return interfaces;
}

}  // namespace weightsync::transport
