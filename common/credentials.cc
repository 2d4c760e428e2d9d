#include "common/credentials.h"

#include <grpcpp/grpcpp.h>

#include "absl/strings/str_replace.h"
#include "common/loopback.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync {
namespace {

constexpr unsigned kReloadSeconds = 1;
constexpr Metric kCertificateExpiry{"weightsync_certificate_expiry_timestamp_seconds", kGauge,
                                    "When this process's certificate expires."};

// gRPC gives it as "ipv4:127.0.0.1:80" or "ipv6:%5B::1%5D:80".
HostPort CallerOf(const grpc::ServerContext& call) {
  const std::string uri = absl::StrReplaceAll(call.peer(), {{"%5B", "["}, {"%5D", "]"}});
  return HostPort::Parse(uri.substr(uri.find(':') + 1)).value_or(HostPort());
}

}  // namespace

absl::StatusOr<Credentials> Credentials::Load(const std::filesystem::path& folder,
                                              const std::string& identity) {
  Credentials credentials;
  credentials.client_ = grpc::InsecureChannelCredentials();
  if (folder.empty()) return credentials;
  if (const absl::Status checked = CheckCertificate(folder, identity); !checked.ok())
    return Prefixed("--tls-dir", checked);

  credentials.folder_ = folder;
  credentials.provider_ = std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
      folder / kKeyFile, folder / kCertificateFile, folder / kAuthorityFile, kReloadSeconds);
  grpc::experimental::TlsChannelCredentialsOptions options;
  options.set_certificate_provider(credentials.provider_);
  options.watch_root_certs();
  options.watch_identity_key_cert_pairs();
  credentials.client_ = grpc::experimental::TlsCredentials(options);
  return credentials;
}

Credentials Credentials::OwnerOnly() {
  Credentials credentials;
  credentials.client_ = grpc::InsecureChannelCredentials();
  credentials.owner_only_ = true;
  return credentials;
}

std::shared_ptr<grpc::ServerCredentials> Credentials::Server() const {
  if (!secure()) return grpc::InsecureServerCredentials();
  grpc::experimental::TlsServerCredentialsOptions options(provider_);
  options.watch_root_certs();
  options.watch_identity_key_cert_pairs();
  options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  return grpc::experimental::TlsServerCredentials(options);
}

absl::Status Credentials::Require(const grpc::ServerContext& call, const HostPort& own, const char* identity,
                                  const char* deed) const {
  if (owner_only_) return RequireOwner(CallerOf(call), own, deed);
  if (!secure()) return absl::OkStatus();
  std::vector<std::string> names;
  for (const grpc::string_ref& name : call.auth_context()->FindPropertyValues(GRPC_PEER_DNS_PROPERTY_NAME)) {
    if (name == identity) return absl::OkStatus();
    names.push_back(Quoted(std::string(name.data(), name.size())));
  }
  return absl::PermissionDeniedError(absl::StrCat("only a certificate for ", identity, " may ", deed,
                                                  ", and the caller's is for ",
                                                  names.empty() ? "no DNS name" : Listed(names), "."));
}

void Credentials::Collect(Scrape& scrape) const {
  if (const std::optional<absl::Time> expiry = secure() ? CertificateExpiry(folder_) : std::nullopt)
    scrape.Add(kCertificateExpiry, {}, static_cast<double>(absl::ToUnixSeconds(*expiry)));
}

}  // namespace weightsync
