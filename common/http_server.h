#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/endpoint.h"

namespace weightsync {

// /metrics, /healthz and /readyz.
absl::StatusOr<std::unique_ptr<Endpoint>> ServeHttp(const HostPort& listen,
                                                    std::function<std::string()> metrics,
                                                    std::function<bool()> ready);

}  // namespace weightsync
