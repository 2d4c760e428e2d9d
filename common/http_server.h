#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/endpoint.h"

namespace weightsync {

// /metrics, /healthz and /readyz. With `owner_only`, the first is for this process's user alone.
absl::StatusOr<std::unique_ptr<Endpoint>> ServeHttp(const HostPort& listen,
                                                    std::function<std::string()> metrics,
                                                    std::function<bool()> ready, bool owner_only = false);

}  // namespace weightsync
