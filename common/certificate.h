#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace weightsync {

// The DNS names by which a certificate says what its holder is.
inline constexpr char kAgentIdentity[] = "weightsync-agent";
inline constexpr char kOperatorIdentity[] = "weightsync-operator";

// The files of a TLS folder, named as in a Kubernetes secret.
inline constexpr char kCertificateFile[] = "tls.crt";
inline constexpr char kKeyFile[] = "tls.key";
inline constexpr char kAuthorityFile[] = "ca.crt";

// Finds what would otherwise show only as failed handshakes: a file that is missing or is not PEM, a key of
// another certificate, another identity or authority, the wrong usage, expiry. Fails with a SpecError.
absl::Status CheckCertificate(const std::filesystem::path& folder, const std::string& identity);

std::optional<absl::Time> CertificateExpiry(const std::filesystem::path& folder);

// The contents of a TLS folder, by file.
using TlsFiles = std::map<std::string, std::string>;

// By identity, from a new authority whose key is not kept. They last ten years.
absl::StatusOr<std::map<std::string, TlsFiles>> IssueCertificates();

}  // namespace weightsync
