#include "common/kube/api_client.h"

#include <httplib.h>
#include <netinet/tcp.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::kube {
namespace {

constexpr std::chrono::seconds kConnectTimeout(3);
constexpr size_t kMaxErrorBytes = 64 << 10;
constexpr size_t kMaxIdle = 8;
constexpr int kMaxRetries = 10;

// A watch may rightly be silent for minutes, so only the kernel can tell that its server has vanished.
void KeepAlive(int socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket, level, option, &value, sizeof(value));
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 15);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set(IPPROTO_TCP, TCP_KEEPCNT, 3);
}

std::string Explained(httplib::Error error) {
  switch (error) {
    case httplib::Error::Connection:
    case httplib::Error::ConnectionTimeout:
      return "cannot be reached";
    case httplib::Error::SSLConnection:
      return "did not complete a TLS handshake";
    case httplib::Error::SSLLoadingCerts:
    case httplib::Error::SSLServerVerification:
      return "could not be verified against the service account's ca.crt";
    default:
      return "did not finish its answer";
  }
}

}  // namespace

std::string Escaped(std::string_view text) {
  std::string escaped;
  for (const unsigned char c : text) {
    const bool plain = absl::ascii_isalnum(c) || c == '-' || c == '.' || c == '_';
    escaped += plain ? std::string(1, static_cast<char>(c)) : absl::StrFormat("%%%02X", c);
  }
  return escaped;
}

absl::Status FromHttp(int code, const std::string& body) {
  const nlohmann::json status = nlohmann::json::parse(body, nullptr, /*allow_exceptions=*/false);
  const bool structured = status.contains("message") && status["message"].is_string();
  const std::string text = structured ? status["message"].get<std::string>() : body;
  const std::string message = absl::StrCat("the API server answered ", code, ": ",
                                           Clipped(std::string(absl::StripAsciiWhitespace(text)), 1000));
  if (code == 401 || code == 403) return absl::PermissionDeniedError(message);
  if (code == 404) return absl::NotFoundError(message);
  if (code == 409) return absl::AbortedError(message);
  // The second is a resource version from before the server's store was restored.
  if (code == 410 || absl::StrContains(body, "ResourceVersionTooLarge"))
    return absl::OutOfRangeError(message);
  return Unavailable(message);
}

struct ApiClient::Attempt {
  absl::Status status;
  std::optional<Duration> retry_after;
};

absl::StatusOr<std::unique_ptr<ApiClient>> ApiClient::InCluster(const std::filesystem::path& account,
                                                                Listener listener) {
  // NOLINTBEGIN(concurrency-mt-unsafe): nothing here sets the environment.
  const char* host = std::getenv("KUBERNETES_SERVICE_HOST");
  const char* port = std::getenv("KUBERNETES_SERVICE_PORT");
  // NOLINTEND(concurrency-mt-unsafe)
  if (host == nullptr || port == nullptr)
    return SpecError(
        "KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT must be set, as they are in a pod.");
  const absl::StatusOr<HostPort> server = HostPort::Parse(absl::StrCat(host, ":", port));
  if (!server.ok()) return Prefixed("KUBERNETES_SERVICE_HOST and _PORT", server.status());
  if (!std::ifstream(account / "ca.crt"))
    return SpecError("cannot read ", (account / "ca.crt").string(), ": ", ErrnoText(errno), ".");
  std::unique_ptr<ApiClient> client(new ApiClient(*server, account, std::move(listener)));
  if (const auto token = client->ReadToken(); !token.ok()) return SpecError(token.status().message());
  return client;
}

ApiClient::ApiClient(HostPort server, std::filesystem::path account, Listener listener)
    : server_(std::move(server)), account_(std::move(account)), listener_(std::move(listener)) {}

ApiClient::~ApiClient() = default;

absl::StatusOr<std::string> ApiClient::ReadToken() const {
  std::string token;
  if (std::ifstream(account_ / "token") >> token) return token;
  return Unavailable("cannot read a token from ", (account_ / "token").string(), ".");
}

std::unique_ptr<httplib::SSLClient> ApiClient::Connection(bool& reused) {
  absl::MutexLock lock(&mutex_);
  reused = !idle_.empty();
  if (reused) {
    std::unique_ptr<httplib::SSLClient> client = std::move(idle_.back());
    idle_.pop_back();
    return client;
  }
  auto client = std::make_unique<httplib::SSLClient>(server_.host, server_.port);
  client->set_ca_cert_path(account_ / "ca.crt");
  client->enable_server_certificate_verification(true);
  client->set_keep_alive(true);
  client->set_tcp_nodelay(true);
  client->set_url_encode(false);
  client->set_socket_options(KeepAlive);
  return client;
}

ApiClient::Attempt ApiClient::Try(const Request& request, const Wait& wait, const Receiver& receiver) {
  const absl::StatusOr<std::string> token = ReadToken();
  if (!token.ok()) return {token.status()};
  bool reused = false;
  std::unique_ptr<httplib::SSLClient> client = Connection(reused);
  const Duration left = std::max<Duration>(wait.deadline - Clock::now(), std::chrono::milliseconds(1));
  client->set_connection_timeout(std::min<Duration>(left, kConnectTimeout));
  client->set_read_timeout(left);
  client->set_write_timeout(left);

  httplib::Request out;
  out.method = request.method;
  out.path = request.path;
  out.body = request.body;
  out.set_header("Authorization", "Bearer " + *token);
  out.set_header("Accept", "application/json");
  out.set_header("User-Agent", absl::StrCat("weightsync/", kRelease));
  if (!request.body.empty()) out.set_header("Content-Type", request.content_type);

  int code = 0;
  int retry_seconds = -1;
  std::string error_body;
  absl::Status received;
  out.response_handler = [&](const httplib::Response& response) {
    code = response.status;
    if (!absl::SimpleAtoi(response.get_header_value("Retry-After"), &retry_seconds)) retry_seconds = -1;
    if (listener_) listener_(request, code);
    // A stop() that came before the request was under way has done nothing.
    return wait.interrupt.status().ok();
  };
  out.content_receiver = [&](const char* data, size_t size, uint64_t, uint64_t) {
    if (code / 100 == 2) received = receiver({data, size});
    if (code / 100 != 2) error_body.append(data, size);
    return received.ok() && error_body.size() < kMaxErrorBytes && Clock::now() < wait.deadline;
  };

  httplib::Response response;
  httplib::Error error = httplib::Error::Success;
  bool complete = false;
  {
    const Interrupt::Watch watch(wait.interrupt, [&](const absl::Status&) { client->stop(); });
    complete = wait.interrupt.status().ok() && client->send(out, response, error);
  }
  if (absl::Status interrupted = wait.interrupt.status(); !interrupted.ok()) return {interrupted};
  if (code == 0 && listener_) listener_(request, 0);
  absl::MutexLock lock(&mutex_);
  if (complete && idle_.size() < kMaxIdle) idle_.push_back(std::move(client));
  if (code == 0) idle_.clear();  // The others lead to the same place.

  if (code != 0 && code / 100 != 2) {
    Attempt failed{FromHttp(code, error_body)};
    if (code == 429 || (code >= 500 && retry_seconds >= 0))
      failed.retry_after = std::chrono::seconds(std::max(retry_seconds, 1));
    return failed;
  }
  if (!received.ok() || complete) return {received};
  Attempt failed{Unavailable("the API server at ", server_.ToString(), " ", Explained(error), ".")};
  // The server may have closed the connection while it lay idle.
  if (reused && code == 0) failed.retry_after = Duration::zero();
  return failed;
}

absl::Status ApiClient::Stream(const Request& request, const Wait& wait, const Receiver& receiver) {
  for (int retries = 0;; ++retries) {
    const Attempt attempt = Try(request, wait, receiver);
    if (!attempt.retry_after || retries == kMaxRetries ||
        Clock::now() + *attempt.retry_after >= wait.deadline || !wait.interrupt.Sleep(*attempt.retry_after)) {
      return attempt.status;
    }
  }
}

absl::StatusOr<std::string> ApiClient::Call(const Request& request, const Wait& wait) {
  std::string body;
  RETURN_IF_ERROR(Stream(request, wait, [&](std::string_view chunk) {
    body += chunk;
    return absl::OkStatus();
  }));
  return body;
}

}  // namespace weightsync::kube
