#pragma once

#include <string>

#include "absl/status/status.h"

namespace weightsync {

// Keeps the agents' and the operator's TLS Secrets if both are there and of one authority, and otherwise
// replaces both. The chart runs this where it is rendered with no cluster to look in, as under Argo CD.
absl::Status GenerateSecrets(const std::string& name_space, const std::string& service_account_dir);

}  // namespace weightsync
