#pragma once

#include "common/metrics.h"

// docs/monitoring.md lists these, and a test holds it to that.
namespace weightsync::metric {

inline constexpr Metric kLeader{"weightsync_operator_leader", kGauge, "1 while this operator leads, else 0."};
inline constexpr Metric kObjects{"weightsync_operator_objects", kGauge, "Objects in the leader's caches."};
inline constexpr Metric kAgents{"weightsync_operator_agents", kGauge, "Agents that the leader knows of."};
inline constexpr Metric kQueueDepth{"weightsync_operator_queue_depth", kGauge,
                                    "Keys that wait to be handled."};
inline constexpr Metric kReconciles{"weightsync_operator_reconciles_total", kCounter,
                                    "Reconciles of resources."};
inline constexpr Metric kApiRequests{"weightsync_operator_api_requests_total", kCounter,
                                     "Requests to the API server. The code is 0 if no answer came."};

}  // namespace weightsync::metric
