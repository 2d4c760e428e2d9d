#include "operator/secrets.h"

#include <set>

#include "absl/strings/escaping.h"
#include "common/certificate.h"
#include "common/kube/api_client.h"
#include "common/kube/fields.h"
#include "common/log.h"
#include "common/status.h"
#include "operator/reconcile/objects.h"

namespace weightsync {

absl::Status GenerateSecrets(const std::string& name_space, const std::string& service_account_dir) {
  ASSIGN_OR_RETURN(const auto api, kube::ApiClient::InCluster(service_account_dir));
  Interrupt never;
  const Wait wait{Clock::now() + std::chrono::seconds(60), never};
  const std::string secrets = "/api/v1/namespaces/" + kube::Escaped(name_space) + "/secrets/";
  ASSIGN_OR_RETURN(const auto issued, IssueCertificates());

  std::map<std::string, kube::Json> stored;
  std::set<std::string> authorities;
  for (const auto& [identity, files] : issued) {
    const absl::StatusOr<std::string> body = api->Call({.path = secrets + identity + "-generated"}, wait);
    if (!body.ok() && !absl::IsNotFound(body.status())) return body.status();
    stored[identity] = kube::At(kube::Parsed(body.value_or("")), "data");
    authorities.insert(kube::TextAt(stored[identity], kAuthorityFile));
  }
  const bool keep = authorities.size() == 1 && !authorities.contains("");

  for (const auto& [identity, files] : issued) {
    const std::string name = identity + "-generated";
    kube::Json secret = {{"apiVersion", "v1"}, {"kind", "Secret"}, {"type", "kubernetes.io/tls"}};
    secret["metadata"]["name"] = name;
    secret["metadata"]["labels"]["app.kubernetes.io/name"] = "weightsync";
    // Secrets that Argo CD once applied itself are no longer among its manifests.
    secret["metadata"]["annotations"] = {{"argocd.argoproj.io/sync-options", "Prune=false"},
                                         {"argocd.argoproj.io/compare-options", "IgnoreExtraneous"}};
    for (const auto& [file, text] : files) secret["data"][file] = absl::Base64Escape(text);
    if (keep) secret["data"] = stored[identity];
    RETURN_IF_ERROR(
        api->Call({"PATCH", absl::StrCat(secrets, name, "?force=true&fieldManager=", kFieldManager),
                   kube::Dumped(secret), "application/apply-patch+yaml"},
                  wait)
            .status());
  }
  Log(Level::kInfo, keep ? "kept the certificates" : "generated the certificates",
      {{"namespace", name_space}});
  return absl::OkStatus();
}

}  // namespace weightsync
