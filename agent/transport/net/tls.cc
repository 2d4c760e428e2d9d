#include "agent/transport/net/tls.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <fstream>
#include <sstream>

#include "common/certificate.h"
#include "common/status.h"

namespace weightsync::transport {
namespace {

std::string LastTlsError() {
  const char* const reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "an unknown error";
}

std::string ContentsOf(const std::filesystem::path& folder) {
  std::ostringstream contents;
  for (const char* file : {kCertificateFile, kKeyFile, kAuthorityFile})
    contents << std::ifstream(folder / file).rdbuf();
  return std::move(contents).str();
}

std::shared_ptr<SSL_CTX> LoadContext(const std::filesystem::path& folder) {
  std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX* const made = context.get();
  const bool loaded = made != nullptr && SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) == 1 &&
                      SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384") == 1 &&
                      SSL_CTX_use_certificate_chain_file(made, (folder / kCertificateFile).c_str()) == 1 &&
                      SSL_CTX_use_PrivateKey_file(made, (folder / kKeyFile).c_str(), SSL_FILETYPE_PEM) == 1 &&
                      SSL_CTX_check_private_key(made) == 1 &&
                      SSL_CTX_load_verify_file(made, (folder / kAuthorityFile).c_str()) == 1;
  if (!loaded) return nullptr;
  SSL_CTX_set_verify(made, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  SSL_CTX_set_num_tickets(made, 0);
  // Every message says how long it is, so a stream that is cut short is noticed without an alert.
  SSL_CTX_set_options(made, SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_mode(made, SSL_MODE_ENABLE_PARTIAL_WRITE);
  // One system call for each record, and not two. A larger buffer gains nothing: OpenSSL moves all that is
  // left in it after each record.
  SSL_CTX_set_read_ahead(made, 1);
  return context;
}

class TlsSocket final : public Socket {
 public:
  TlsSocket(SSL* ssl, bool bulk) : ssl_(ssl, SSL_free), bulk_(bulk) {}

  absl::StatusOr<Progress> Handshake() override { return Outcome(SSL_do_handshake(ssl_.get()), 0); }

  absl::Status RequireAgent() const override {
    constexpr unsigned kExact = X509_CHECK_FLAG_NEVER_CHECK_SUBJECT | X509_CHECK_FLAG_NO_WILDCARDS;
    X509* const peer = SSL_get0_peer_certificate(ssl_.get());
    if (peer != nullptr && X509_check_host(peer, kAgentIdentity, 0, kExact, nullptr) == 1)
      return absl::OkStatus();
    return absl::PermissionDeniedError(
        absl::StrCat("only a certificate for ", kAgentIdentity, " may send or read weights."));
  }

  absl::StatusOr<Progress> Read(std::span<std::byte> into) override {
    size_t bytes = 0;
    const int result = SSL_read_ex(ssl_.get(), into.data(), into.size(), &bytes);
    return Outcome(result, bytes);
  }

  absl::StatusOr<Progress> Write(std::span<const std::byte> head, std::span<const std::byte> body) override {
    // Without a cork, each record would cross the network stack as a packet of its own.
    if (bulk_) Cork(true);
    const std::span<const std::byte> part = head.empty() ? body : head;
    size_t bytes = 0;
    const int result = SSL_write_ex(ssl_.get(), part.data(), part.size(), &bytes);
    absl::StatusOr<Progress> progress = Outcome(result, bytes);
    if (bytes == head.size() + body.size()) Cork(false);
    return progress;
  }

 private:
  void Cork(bool corked) {
    const int value = corked ? 1 : 0;
    if (std::exchange(corked_, corked) != corked)
      setsockopt(SSL_get_fd(ssl_.get()), IPPROTO_TCP, TCP_CORK, &value, sizeof(value));
  }

  absl::StatusOr<Progress> Outcome(int result, size_t bytes) const {
    if (result > 0) return Progress{bytes};
    const int number = errno;
    switch (SSL_get_error(ssl_.get(), result)) {
      case SSL_ERROR_WANT_READ:
        return Progress{0, Progress::Awaits::kReadable};
      case SSL_ERROR_WANT_WRITE:
        return Progress{0, Progress::Awaits::kWritable};
      case SSL_ERROR_ZERO_RETURN:
        return SocketError(0);
      case SSL_ERROR_SYSCALL:
        ERR_clear_error();
        return SocketError(number);
      default:
        break;
    }
    const std::string reason = LastTlsError();
    const int64_t verified = SSL_get_verify_result(ssl_.get());
    if (verified == X509_V_OK) return Unavailable("TLS failed: ", reason, ".");
    return Unavailable("its certificate does not verify against ", kAuthorityFile, ": ",
                       X509_verify_cert_error_string(verified), ".");
  }

  const std::unique_ptr<SSL, decltype(&SSL_free)> ssl_;
  const bool bulk_;
  bool corked_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Socket>> Tls::Wrap(int descriptor, bool caller, bool bulk) {
  absl::MutexLock lock(&mutex_);
  if (std::string contents = ContentsOf(folder_); context_ == nullptr || contents != loaded_) {
    // Files that are half rotated leave the last good ones in use.
    if (std::shared_ptr<SSL_CTX> fresh = LoadContext(folder_)) context_ = std::move(fresh);
    loaded_ = std::move(contents);
  }
  SSL* const ssl = context_ != nullptr ? SSL_new(context_.get()) : nullptr;
  auto socket = std::make_unique<TlsSocket>(ssl, bulk);
  if (ssl == nullptr || SSL_set_fd(ssl, descriptor) != 1)
    return Unavailable("TLS cannot start from ", folder_.string(), ": ", LastTlsError(), ".");
  ERR_clear_error();
  caller ? SSL_set_connect_state(ssl) : SSL_set_accept_state(ssl);
  return socket;
}

}  // namespace weightsync::transport
