#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace weightsync::transport {

struct Interface {
  // Whether a numeric address is in its subnet.
  bool Reaches(const std::string& other) const;
  // Whether listening at `host`, which may be a name or a wildcard, takes in its address.
  bool IsCoveredBy(const std::string& host) const;

  std::string name;
  std::string address;
  int prefix = 0;
};

// Those that are up, each with its first IPv4 address or else its first IPv6 one that is not link-local. By
// name.
std::vector<Interface> ListInterfaces();

// The ones whose names match a shell pattern. Fails if some pattern matches none.
absl::StatusOr<std::vector<Interface>> ChooseInterfaces(const std::vector<std::string>& patterns);

}  // namespace weightsync::transport
