#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "agent/transport/net/interfaces.h"
#include "agent/transport/net/reactor.h"
#include "agent/transport/sync_context.h"

namespace weightsync::transport {

class TcpSender;

inline constexpr int kMostTcpConnections = 64;  // Of one link.

struct TcpSettings {
  std::function<std::shared_ptr<Connection>(Reactor::Route)> dial;
  // With none, weights go where queries do.
  std::vector<Interface> interfaces;
  // Of each link. It has at least one for each of the sender's interfaces.
  int connections = 4;
};

// All of an agent's TCP links. It outlives them. Thread-safe.
class TcpLinks {
 public:
  explicit TcpLinks(TcpSettings settings) : settings_(std::move(settings)) {}

  const TcpSettings& settings() const { return settings_; }
  // The one that the agent listens on.
  void SetPort(int port) { port_ = port; }
  std::unique_ptr<Backend> CreateBackend();
  absl::StatusOr<std::shared_ptr<Link>> Connect(const LinkOptions& options, std::shared_ptr<LinkOwner> owner);
  // Adds a connection that has been accepted to the link that it names, or refuses it.
  void Join(const std::shared_ptr<Connection>& connection, const absl::Status& allowed);

 private:
  std::shared_ptr<TcpSender> Find(const std::string& sync, const std::string& key) const;

  const TcpSettings settings_;
  std::atomic<int> port_ = 0;
  mutable absl::Mutex mutex_;
  // By sync and key.
  std::map<std::pair<std::string, std::string>, std::weak_ptr<TcpSender>> senders_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::transport
