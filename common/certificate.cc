#include "common/certificate.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <memory>
#include <vector>

#include "common/random_id.h"
#include "common/status.h"

namespace weightsync {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

Owned<BIO> OpenPem(const std::filesystem::path& path) { return {BIO_new_file(path.c_str(), "r"), BIO_vfree}; }

std::vector<Owned<X509>> ReadCertificates(const std::filesystem::path& path) {
  std::vector<Owned<X509>> certificates;
  const Owned<BIO> file = OpenPem(path);
  while (X509* next = file ? PEM_read_bio_X509(file.get(), nullptr, nullptr, nullptr) : nullptr)
    certificates.emplace_back(next, X509_free);
  return certificates;
}

// Null if the chain leads to one of the authorities, and may be used for `purpose`.
const char* ChainProblem(const std::vector<Owned<X509>>& chain, const std::vector<Owned<X509>>& authorities,
                         int purpose) {
  const Owned<X509_STORE> store(X509_STORE_new(), X509_STORE_free);
  for (const Owned<X509>& authority : authorities) X509_STORE_add_cert(store.get(), authority.get());
  const Owned<STACK_OF(X509)> links(sk_X509_new_null(), [](STACK_OF(X509) * stack) { sk_X509_free(stack); });
  for (const Owned<X509>& link : chain) sk_X509_push(links.get(), link.get());
  const Owned<X509_STORE_CTX> context(X509_STORE_CTX_new(), X509_STORE_CTX_free);
  X509_STORE_CTX_init(context.get(), store.get(), chain.front().get(), links.get());
  X509_STORE_CTX_set_purpose(context.get(), purpose);
  X509_STORE_CTX_set_flags(context.get(), X509_V_FLAG_PARTIAL_CHAIN);
  if (X509_verify_cert(context.get()) == 1) return nullptr;
  return X509_verify_cert_error_string(X509_STORE_CTX_get_error(context.get()));
}

struct KeyPair {
  Owned<EVP_PKEY> key{EVP_EC_gen("P-256"), EVP_PKEY_free};
  Owned<X509> certificate{X509_new(), X509_free};
};

// `issuer` may be `subject` itself. False if OpenSSL fails.
bool Sign(KeyPair& subject, const std::string& name, const KeyPair& issuer,
          const std::vector<std::pair<int, std::string>>& extensions) {
  constexpr int kDays = 3650;
  constexpr int kSecondsOfSkew = 3600;
  X509* certificate = subject.certificate.get();
  bool done =
      subject.key != nullptr && certificate != nullptr &&
      X509_set_version(certificate, X509_VERSION_3) == 1 &&
      ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate), RandomId()) == 1 &&
      X509_gmtime_adj(X509_getm_notBefore(certificate), -kSecondsOfSkew) != nullptr &&
      X509_time_adj_ex(X509_getm_notAfter(certificate), kDays, 0, nullptr) != nullptr &&
      X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC,
                                 reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0) == 1 &&
      X509_set_issuer_name(certificate, X509_get_subject_name(issuer.certificate.get())) == 1 &&
      X509_set_pubkey(certificate, subject.key.get()) == 1;
  for (const auto& [kind, value] : extensions) {
    const Owned<X509_EXTENSION> extension(X509V3_EXT_conf_nid(nullptr, nullptr, kind, value.c_str()),
                                          X509_EXTENSION_free);
    done = done && extension != nullptr && X509_add_ext(certificate, extension.get(), -1) == 1;
  }
  return done && X509_sign(certificate, issuer.key.get(), EVP_sha256()) > 0;
}

// Empty if `write` fails.
template <typename Write>
std::string Pem(const Write& write) {
  const Owned<BIO> buffer(BIO_new(BIO_s_mem()), BIO_vfree);
  if (buffer == nullptr || write(buffer.get()) != 1) return "";
  char* text = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(buffer.get(), &text));
  return {text, size};
}

}  // namespace

absl::StatusOr<std::map<std::string, TlsFiles>> IssueCertificates() {
  const auto failure = [] {
    return Unavailable("OpenSSL cannot make a certificate: error ", ERR_get_error(), ".");
  };
  KeyPair authority;
  if (!Sign(authority, "weightsync", authority,
            {{NID_basic_constraints, "critical,CA:TRUE"}, {NID_key_usage, "critical,keyCertSign"}}))
    return failure();
  std::map<std::string, TlsFiles> issued;
  for (const std::string identity : {kAgentIdentity, kOperatorIdentity}) {
    KeyPair own;
    if (!Sign(own, identity, authority,
              {{NID_subject_alt_name, "DNS:" + identity},
               {NID_ext_key_usage, identity == kAgentIdentity ? "serverAuth,clientAuth" : "clientAuth"}}))
      return failure();
    const TlsFiles& files = issued[identity] = {
        {kAuthorityFile, Pem([&](BIO* to) { return PEM_write_bio_X509(to, authority.certificate.get()); })},
        {kCertificateFile, Pem([&](BIO* to) { return PEM_write_bio_X509(to, own.certificate.get()); })},
        {kKeyFile, Pem([&](BIO* to) {
           return PEM_write_bio_PrivateKey(to, own.key.get(), nullptr, nullptr, 0, nullptr, nullptr);
         })}};
    if (std::ranges::any_of(files, [](const auto& file) { return file.second.empty(); })) return failure();
  }
  return issued;
}

absl::Status CheckCertificate(const std::filesystem::path& folder, const std::string& identity) {
  const std::string certificate_path = folder / kCertificateFile;
  const std::string key_path = folder / kKeyFile;
  const std::string authority_path = folder / kAuthorityFile;
  for (const std::string& path : {certificate_path, key_path, authority_path}) {
    if (OpenPem(path) == nullptr) return SpecError("cannot read ", path, ": ", ErrnoText(errno), ".");
  }
  const std::vector<Owned<X509>> chain = ReadCertificates(certificate_path);
  const std::vector<Owned<X509>> authorities = ReadCertificates(authority_path);
  if (chain.empty() || authorities.empty())
    return SpecError(chain.empty() ? certificate_path : authority_path, " holds no PEM certificate.");

  const auto no_password = [](char*, int, int, void*) { return -1; };
  const Owned<EVP_PKEY> key(PEM_read_bio_PrivateKey(OpenPem(key_path).get(), nullptr, no_password, nullptr),
                            EVP_PKEY_free);
  if (key == nullptr) return SpecError(key_path, " holds no PEM key without a password.");
  if (X509_check_private_key(chain.front().get(), key.get()) != 1)
    return SpecError(key_path, " is not the key of ", certificate_path, ".");
  if (X509_check_host(chain.front().get(), identity.c_str(), 0,
                      X509_CHECK_FLAG_NEVER_CHECK_SUBJECT | X509_CHECK_FLAG_NO_WILDCARDS, nullptr) != 1) {
    return SpecError(certificate_path, " must have the DNS name ", identity, " among its alternative names.");
  }
  const char* problem = ChainProblem(chain, authorities, X509_PURPOSE_SSL_CLIENT);
  if (problem == nullptr && identity == kAgentIdentity)
    problem = ChainProblem(chain, authorities, X509_PURPOSE_SSL_SERVER);
  if (problem != nullptr)
    return SpecError(certificate_path, " does not verify against ", authority_path, ": ", problem, ".");
  return absl::OkStatus();
}

std::optional<absl::Time> CertificateExpiry(const std::filesystem::path& folder) {
  const std::vector<Owned<X509>> chain = ReadCertificates(folder / kCertificateFile);
  tm parts{};
  if (chain.empty() || ASN1_TIME_to_tm(X509_get0_notAfter(chain.front().get()), &parts) != 1)
    return std::nullopt;
  return absl::FromTM(parts, absl::UTCTimeZone());
}

}  // namespace weightsync
