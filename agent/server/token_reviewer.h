#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/kube/api_client.h"

namespace weightsync::server {

struct PodIdentity {
  std::string name_space;
  std::string name;
  std::string uid;
};

// Asks the API server which pod a rank's token belongs to. Thread-safe.
class TokenReviewer {
 public:
  TokenReviewer(std::unique_ptr<kube::ApiClient> api, std::string node)
      : api_(std::move(api)), node_(std::move(node)) {}

  // A SpecError unless the token is valid, is for this audience, and is bound to a pod of this node.
  // Unavailable if that cannot be learnt.
  absl::StatusOr<PodIdentity> Review(const std::string& token);

 private:
  struct Reviewed {
    PodIdentity pod;
    Time at;
  };

  absl::StatusOr<PodIdentity> Ask(const std::string& token);
  std::optional<PodIdentity> Recall(const std::string& token, Duration within);

  const std::unique_ptr<kube::ApiClient> api_;
  const std::string node_;
  absl::Mutex mutex_;
  std::map<std::string, Reviewed> accepted_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::server
