#include "agent/server/token_reviewer.h"

#include "absl/strings/str_split.h"
#include "common/kube/fields.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::server {
namespace {

constexpr std::chrono::seconds kReviewTimeout(8);
// A pod's ranks join together, and need only one review.
constexpr std::chrono::seconds kTrustedFor(10);
// While the API server is down, a rank can reconnect with a token that was accepted this recently. Its pod
// must still be one that the operator last listed.
constexpr std::chrono::hours kTrustedWhileDownFor(1);
constexpr size_t kMaxAccepted = 4 * kMaxConnections;

std::string Extra(const kube::Json& user, const std::string& name) {
  const kube::Json& values = kube::At(user, "extra", ("authentication.kubernetes.io/" + name).c_str());
  return values.is_array() && values.size() == 1 ? kube::TextAt(values[0]) : "";
}

}  // namespace

absl::StatusOr<PodIdentity> TokenReviewer::Review(const std::string& token) {
  if (token.empty()) {
    return SpecError(
        "this agent admits only ranks that prove their pod, and the client sent no token. Mount ",
        "a projected service-account token of audience ", kTokenAudience,
        " at /var/run/secrets/weightsync.io/token, or set WEIGHTSYNC_TOKEN_FILE.");
  }
  if (std::optional<PodIdentity> known = Recall(token, kTrustedFor)) return *known;
  absl::StatusOr<PodIdentity> pod = Ask(token);
  if (absl::IsUnavailable(pod.status())) {
    if (std::optional<PodIdentity> known = Recall(token, kTrustedWhileDownFor)) return *known;
    return pod;
  }
  absl::MutexLock lock(&mutex_);
  accepted_.erase(token);
  if (accepted_.size() >= kMaxAccepted)
    accepted_.erase(
        std::ranges::min_element(accepted_, {}, [](const auto& entry) { return entry.second.at; }));
  if (pod.ok()) accepted_[token] = {*pod, Clock::now()};
  return pod;
}

std::optional<PodIdentity> TokenReviewer::Recall(const std::string& token, Duration within) {
  absl::MutexLock lock(&mutex_);
  const auto found = accepted_.find(token);
  if (found == accepted_.end() || Clock::now() - found->second.at > within) return std::nullopt;
  return found->second.pod;
}

absl::StatusOr<PodIdentity> TokenReviewer::Ask(const std::string& token) {
  const kube::Json review = {{"apiVersion", "authentication.k8s.io/v1"},
                             {"kind", "TokenReview"},
                             {"spec", {{"token", token}, {"audiences", {kTokenAudience}}}}};
  Interrupt never;
  const absl::StatusOr<std::string> body =
      api_->Call({"POST", "/apis/authentication.k8s.io/v1/tokenreviews", kube::Dumped(review)},
                 {Clock::now() + kReviewTimeout, never});
  if (!body.ok())
    return Unavailable("the agent cannot have the pod's token reviewed: ", body.status().message());

  const kube::Json answer = kube::Parsed(*body);
  const kube::Json& status = kube::At(answer, "status");
  if (kube::At(status, "authenticated") != true)
    return SpecError("the pod's token is not valid: ", Clipped(kube::TextAt(status, "error"), 500), ".");
  // An authenticator that knows nothing of audiences accepts a token that was meant for the API server.
  const kube::Json& audiences = kube::At(status, "audiences");
  if (std::find(audiences.begin(), audiences.end(), kTokenAudience) == audiences.end())
    return SpecError("the pod's token is not for the audience ", kTokenAudience, ".");

  const kube::Json& user = kube::At(status, "user");
  const std::vector<std::string> parts = absl::StrSplit(kube::TextAt(user, "username"), ':');
  const std::string uid = Extra(user, "pod-uid");
  if (parts.size() != 4 || parts[0] != "system" || parts[1] != "serviceaccount" || uid.empty())
    return SpecError("the token is not bound to a pod. Use a projected service-account token.");
  PodIdentity pod{parts[2], Extra(user, "pod-name"), uid};
  if (const std::string node = Extra(user, "node-name"); node != node_) {
    return SpecError("the token of pod ", pod.name_space, "/", pod.name, " names ",
                     node.empty() ? "no node" : "node " + node, ", and this is the agent of node ", node_,
                     ".");
  }
  return pod;
}

}  // namespace weightsync::server
