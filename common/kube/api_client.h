#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/endpoint.h"
#include "common/interrupt.h"

namespace httplib {
class SSLClient;
}

namespace weightsync::kube {

inline constexpr char kServiceAccountDir[] = "/var/run/secrets/kubernetes.io/serviceaccount";

struct Request {
  std::string method = "GET";
  // With its query, already escaped.
  std::string path;
  std::string body;
  std::string content_type = "application/json";
};

// For one segment of a path, or one value of a query.
std::string Escaped(std::string_view text);

// HTTP codes that callers act on, as status codes: 404 is kNotFound, 409 kAborted, 410 kOutOfRange, and 401
// and 403 kPermissionDenied. `body` is a Status object, or any text.
absl::Status FromHttp(int code, const std::string& body);

// Talks to the Kubernetes API server as a service account. The token is read for each request, so it can be
// rotated. Thread-safe.
class ApiClient {
 public:
  using Receiver = std::function<absl::Status(std::string_view chunk)>;
  // Is told each answer's HTTP code, or 0 if none came.
  using Listener = std::function<void(const Request&, int code)>;

  // The server is at KUBERNETES_SERVICE_HOST and _PORT; `account` has `token` and `ca.crt`.
  static absl::StatusOr<std::unique_ptr<ApiClient>> InCluster(const std::filesystem::path& account,
                                                              Listener listener = nullptr);
  ~ApiClient();

  // The body of a successful answer. Waits out a 429 if the deadline allows.
  absl::StatusOr<std::string> Call(const Request& request, const Wait& wait);
  // The same, but hands the body over as it arrives. An error from `receiver` ends the call, and is returned.
  absl::Status Stream(const Request& request, const Wait& wait, const Receiver& receiver);

 private:
  struct Attempt;

  ApiClient(HostPort server, std::filesystem::path account, Listener listener);
  absl::StatusOr<std::string> ReadToken() const;
  std::unique_ptr<httplib::SSLClient> Connection(bool& reused);
  Attempt Try(const Request& request, const Wait& wait, const Receiver& receiver);

  const HostPort server_;
  const std::filesystem::path account_;
  const Listener listener_;
  absl::Mutex mutex_;
  // A client runs one request at a time.
  std::vector<std::unique_ptr<httplib::SSLClient>> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::kube
