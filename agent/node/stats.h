#pragma once

#include <string>

#include "agent/coordinator/rank_call.h"
#include "agent/memory/cgroup.h"
#include "agent/transport/transport.h"
#include "common/metrics.h"
#include "control.pb.h"

namespace weightsync::node {

// docs/monitoring.md lists these, and a test holds it to that.
namespace metric {

inline constexpr Metric kHostMemory{"weightsync_host_memory_bytes", kGauge,
                                    "Host memory that the ledger has granted."};
inline constexpr Metric kHostMemoryLimit{"weightsync_host_memory_limit_bytes", kGauge,
                                         "The tightest limit on the sync's host memory on this node."};
inline constexpr Metric kHostMemoryHeadroom{"weightsync_host_memory_headroom_bytes", kGauge,
                                            "What the sync could still be granted on this node."};
inline constexpr Metric kHostMemoryPeak{"weightsync_host_memory_peak_bytes", kGauge,
                                        "The most host memory that the sync has held on this node."};
inline constexpr Metric kMemoryPressure{
    "weightsync_host_memory_pressure", kGauge,
    "1 from a refusal of memory until a version passes without one, else 0."};
inline constexpr Metric kConnected{"weightsync_coordinator_connected", kGauge,
                                   "1 while this node reaches the sync's coordinator, else 0."};
inline constexpr Metric kDeviceMemory{"weightsync_device_memory_bytes", kGauge,
                                      "GPU memory that the agent has allocated."};
inline constexpr Metric kDeviceMemoryLimit{"weightsync_device_memory_limit_bytes", kGauge,
                                           "The most that the agent allocates on a GPU."};
inline constexpr Metric kPinnedMemory{"weightsync_pinned_memory_bytes", kGauge,
                                      "Host memory that the agent has pinned for a GPU."};
inline constexpr Metric kNcclLinks{"weightsync_nccl_links", kGauge,
                                   "The agent's NCCL communicators on a GPU."};
inline constexpr Metric kVersion{"weightsync_version", kGauge, "The newest committed version."};
inline constexpr Metric kVersionTime{"weightsync_version_timestamp_seconds", kGauge,
                                     "When the newest version was committed."};
inline constexpr Metric kPublishPending{"weightsync_publish_pending_seconds", kGauge,
                                        "For how long the trainer has been trying to publish, or 0."};
inline constexpr Metric kTrainerRanks{"weightsync_trainer_ranks", kGauge, "Trainer ranks that have joined."};
inline constexpr Metric kReplicas{"weightsync_replicas", kGauge, "Replicas that have all their ranks."};
inline constexpr Metric kMinReplicas{"weightsync_min_replicas", kGauge, "A group's minReplicas."};
inline constexpr Metric kLagVersions{"weightsync_replica_lag_versions", kGauge,
                                     "The newest version's number, less the replica's."};
inline constexpr Metric kLagSeconds{"weightsync_replica_lag_seconds", kGauge,
                                    "For how long a replica has lacked a version and reached none, or 0."};
inline constexpr Metric kReplicaState{"weightsync_replica_state", kGauge,
                                      "Always 1. The labels say what a replica is doing, and where."};
inline constexpr Metric kCheckFailed{"weightsync_replica_check_failed", kGauge,
                                     "1 from a replica's failed check until it passes one, else 0."};
inline constexpr Metric kReplicaVersion{"weightsync_replica_version", kGauge,
                                        "The version that a replica last reached, or 0 if it is in doubt."};
inline constexpr Metric kReplicaReady{"weightsync_replica_ready", kGauge,
                                      "1 while a replica holds one whole version, else 0."};
inline constexpr Metric kTransferBytes{"weightsync_transfer_bytes_total", kCounter,
                                       "Encoded weight bytes moved between agents."};
inline constexpr Metric kCalls{"weightsync_calls_total", kCounter,
                               "Calls of publish, update and offload by this node's ranks."};
inline constexpr Metric kStageSeconds{"weightsync_stage_seconds_total", kCounter,
                                      "Time that this node's ranks spent in each stage of a call."};
inline constexpr Metric kTrainerStall{"weightsync_trainer_stall_seconds", kHistogram,
                                      "The time that a trainer rank spent inside publish."};
inline constexpr Metric kEnginePause{"weightsync_engine_pause_seconds", kHistogram,
                                     "An engine rank's time from before_update to the end of after_update."};
inline constexpr Metric kWireBytes{"weightsync_wire_bytes_total", kCounter,
                                   "Encoded weight bytes that this node's ranks produced or took in."};
inline constexpr Metric kCompared{"weightsync_compared_elements_total", kCounter,
                                  "Elements of delta publishes."};
inline constexpr Metric kChanged{"weightsync_changed_elements_total", kCounter,
                                 "Those of them that had changed, or were marked."};
inline constexpr Metric kFallbacks{"weightsync_fallbacks_total", kCounter,
                                   "Calls that took a slower way than was wanted."};
inline constexpr Metric kRepairs{"weightsync_repaired_pieces_total", kCounter,
                                 "Pieces that failed verification and were sent again."};
inline constexpr Metric kChecks{"weightsync_checks_total", kCounter,
                                "Verifications, audits and comparisons of this node's ranks."};
inline constexpr Metric kCgroupLimit{"weightsync_cgroup_memory_limit_bytes", kGauge,
                                     "The memory limit of the agent's cgroup, if it has one."};
inline constexpr Metric kCgroupUsed{"weightsync_cgroup_memory_used_bytes", kGauge,
                                    "The memory that the cgroup uses, less its inactive page cache."};
inline constexpr Metric kOomKills{"weightsync_cgroup_oom_kills_total", kCounter,
                                  "Processes of the cgroup that were killed for want of memory."};

}  // namespace metric

// What a replica holds.
struct ReplicaVersion {
  std::string group;
  std::string replica;
  uint64_t version = 0;
  bool ready = false;
};

void CollectReplicaVersion(const std::string& sync, const ReplicaVersion& held, Scrape& scrape);
// What only the coordinator knows.
void CollectRoster(const std::string& sync, const pb::Roster& roster, int64_t unix_micros, Scrape& scrape);
void CollectCgroup(const memory::Cgroup& cgroup, Scrape& scrape);

// One sync's counters on one node. Thread-safe.
class Stats : public Counters {
 public:
  Stats();

  // For batches that cross the network. `direction` is "sent" or "received".
  void Meter(const char* direction, const pb::PieceBatch& batch);
  void CountFallback(pb::Reason::Code code);
  void CountCall(const pb::Call& request, const RankCall& call, const absl::StatusOr<pb::Report>& report);
  void CountChecks(const pb::Call& request, const absl::StatusOr<pb::Report>& report,
                   const std::optional<pb::CheckReport>& check);

 private:
  void CountTransfer(const char* direction, bool delta, pb::Transport transport, double bytes);
};

}  // namespace weightsync::node
