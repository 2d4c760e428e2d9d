#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/certificate.h"
#include "common/endpoint.h"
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

// How a process proves itself to agents, and checks its callers: by mutual TLS, by its user, or not at all.
// New connections use the files as they were a second ago, so that they can be rotated. Copies share them.
// Thread-safe.
class Credentials {
 public:
  // With an empty `folder`, connections are plaintext and every caller is allowed everything.
  static absl::StatusOr<Credentials> Load(const std::filesystem::path& folder, const std::string& identity);
  // Plaintext on loopback, with processes of this one's user alone.
  static Credentials OwnerOnly();

  bool secure() const { return !folder_.empty(); }
  const std::filesystem::path& folder() const { return folder_; }
  bool owner_only() const { return owner_only_; }
  const std::shared_ptr<grpc::ChannelCredentials>& client() const { return client_; }
  std::shared_ptr<grpc::ServerCredentials> Server() const;

  // Fails with kPermissionDenied unless the caller's certificate has this identity, or it is the owner.
  // `own` is the address that it called, and `deed` what it asked to do.
  absl::Status Require(const grpc::ServerContext& call, const HostPort& own, const char* identity,
                       const char* deed) const;

  void Collect(Scrape& scrape) const;

 private:
  std::filesystem::path folder_;
  bool owner_only_ = false;
  std::shared_ptr<grpc::experimental::CertificateProviderInterface> provider_;
  std::shared_ptr<grpc::ChannelCredentials> client_;
};

}  // namespace weightsync
