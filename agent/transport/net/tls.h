#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "agent/transport/net/socket.h"

struct ssl_ctx_st;

namespace weightsync::transport {

// Mutual TLS 1.3 from an agent's folder of certificates. OpenSSL works on the socket itself, with no buffer
// of ours between. A new connection uses the files as they are then. Thread-safe.
class Tls {
 public:
  explicit Tls(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // A `bulk` connection gives up some latency for fewer packets.
  absl::StatusOr<std::unique_ptr<Socket>> Wrap(int descriptor, bool caller, bool bulk);

 private:
  const std::filesystem::path folder_;
  absl::Mutex mutex_;
  std::shared_ptr<ssl_ctx_st> context_ ABSL_GUARDED_BY(mutex_);
  std::string loaded_ ABSL_GUARDED_BY(mutex_);  // The files, when they were last tried.
};

}  // namespace weightsync::transport
