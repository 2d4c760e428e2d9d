#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "common/clock.h"
#include "common/endpoint.h"

namespace weightsync::transport {

// A TCP connection between two agents, with TLS if they have it. No method waits. Callbacks run one at a
// time, on a thread that serves other connections too, and never inside the call that was given them. It
// stays open until it fails or is closed. Thread-safe.
class Connection {
 public:
  using Done = std::function<void(const absl::Status&)>;

  virtual ~Connection() = default;

  // Writes are made in order. `done`, which may be null, must keep `body` alive.
  virtual void Write(std::string head, std::span<const std::byte> body, Done done) = 0;
  // Fills all of `into`, which `done` must keep alive. One at a time.
  virtual void Read(std::span<std::byte> into, Done done) = 0;
  // Runs `task` as it does callbacks.
  virtual void Post(std::function<void()> task) = 0;
  // Fails what is pending, and all that comes later. The first cause sticks.
  virtual void Close(const absl::Status& cause) = 0;
  // Closes it at that time, unless this is called again first.
  virtual void CloseAt(Time deadline, const absl::Status& cause) = 0;
  // Known once it is connected.
  virtual HostPort local() const = 0;
};

// A caller says which it wants in the last byte of its preamble.
enum class Purpose : char { kQueries = 'Q', kData = 'D' };

}  // namespace weightsync::transport
