#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/certificate.h"
#include "common/metrics.h"

namespace grpc {
class ChannelCredentials;
class ServerContext;
class ServerCredentials;
namespace experimental {
class CertificateProviderInterface;
}
}  // namespace grpc

namespace weightsync {

// How a process proves itself to agents, and checks its callers: mutual TLS, or nothing. New connections use
// the files as they were a second ago, so that they can be rotated. Copies share them. Thread-safe.
class Credentials {
 public:
  // With an empty `folder`, connections are plaintext and every caller is allowed everything.
  static absl::StatusOr<Credentials> Load(const std::filesystem::path& folder, const std::string& identity);

  bool secure() const { return !folder_.empty(); }
  const std::shared_ptr<grpc::ChannelCredentials>& client() const { return client_; }
  std::shared_ptr<grpc::ServerCredentials> Server() const;

  // Fails with kPermissionDenied unless the caller's certificate has this identity. `deed` is what it
  // asked to do.
  absl::Status Require(const grpc::ServerContext& call, const char* identity, const char* deed) const;

  void Collect(Scrape& scrape) const;

 private:
  std::filesystem::path folder_;
  std::shared_ptr<grpc::experimental::CertificateProviderInterface> provider_;
  std::shared_ptr<grpc::ChannelCredentials> client_;
};

}  // namespace weightsync
