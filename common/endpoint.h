#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace weightsync {

struct HostPort {
  // "host:port" or "[v6]:port". Port 0 asks for any free one.
  static absl::StatusOr<HostPort> Parse(const std::string& text);
  std::string ToString() const;
  bool loopback() const;

  std::string host;
  int port = 0;
};

// The operator gives each agent's address with its node's name in front, as "gpu-7@10.0.0.5:7410", so that
// whatever speaks of an agent names the node.
std::string NamedAddress(const std::string& node, const std::string& host_port);
// Each takes an agent's address in either form. One that has no name stands for its own node.
std::string HostPortOf(const std::string& address);
std::string NodeOf(const std::string& address);

// Neither server library says why it could not bind.
absl::Status CannotListen(const HostPort& address, const char* flag);

// A server that runs until it is destroyed.
class Endpoint {
 public:
  virtual ~Endpoint() = default;
  // With the port that it was really given.
  virtual std::string address() const = 0;
};

}  // namespace weightsync
