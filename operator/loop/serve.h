#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/kube/api_client.h"

namespace weightsync {

struct OperatorOptions {
  std::string name_space;
  std::string identity;
  std::string lease = "weightsync-operator";
  int lease_seconds = 15;
  std::string agent_selector;
  int agent_port = 7410;
  std::string socket_dir;
  std::vector<std::string> client_namespaces;
  std::string tls_dir;
  std::string service_account_dir = kube::kServiceAccountDir;
  std::string metrics_listen = "127.0.0.1:7411";
};

// Leads whenever it holds the Lease, until SIGTERM or SIGINT.
absl::Status RunOperator(const OperatorOptions& options);

}  // namespace weightsync
