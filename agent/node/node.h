#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "agent/distribute/relay.h"
#include "agent/node/coordinator_client.h"
#include "agent/node/fallback_reasons.h"
#include "agent/node/stats.h"
#include "agent/transport/sync_context.h"
#include "agent/update/lookahead.h"
#include "agent/update/offloader.h"

namespace weightsync::node {

// The highest version that an agent has seen of each sync, kept across its restarts.
class VersionRecord {
 public:
  virtual ~VersionRecord() = default;
  // At least the highest version that was noted.
  virtual uint64_t Highest(const std::string& sync) const = 0;
  virtual void Note(const std::string& sync, uint64_t version) = 0;
  // Why what was noted may not outlast a restart, or empty.
  virtual std::string Unsaved() const { return ""; }
};

// What all the syncs of an agent share. It outlives them.
struct Services {
  memory::Ledger& ledger;
  ThreadPool& pool;
  Timer& timer;
  const HostKernels& kernels;
  transport::Transport& transport;
  VersionRecord& versions;
  gpu::Gpus& gpus;
  int64_t link_rate = 0;  // See BandwidthGauge.
  // False if the agent has TLS, and nobody has said that weights may cross the network without it.
  bool trusted_fabric = true;
};

// One sync on one node: everything that its ranks there share. Thread-safe.
class Node final : public transport::Peer {
 public:
  Node(const Services& services, const std::string& sync, const std::string& address,
       const std::string& coordinator, const Spec& spec);
  ~Node() override;

  const std::string& address() const { return distribution_.peers.self(); }
  std::shared_ptr<const Spec> spec() const {
    absl::MutexLock lock(&mutex_);
    return spec_;
  }
  void SetSpec(const Spec& spec);
  // Fails every call and stream, now and later.
  void Close(const absl::Status& cause);
  // Answers another node, as the trainer's node or as a relay.
  absl::Status Read(const pb::PieceQuery& query, Gpu* gpu, const Wait& wait,
                    const BatchHandler& handler) override;

  // It hears of every commit, until it is replaced with null.
  void SetLookahead(uint64_t member, update::Lookahead* lookahead);
  VersionId committed() const {
    absl::MutexLock lock(&mutex_);
    return {last_commit_.version(), last_commit_.incarnation()};
  }
  // What an engine rank on this node holds, for the metrics; nothing once it has left.
  void SetReplicaVersion(uint64_t member, const std::optional<ReplicaVersion>& held);
  // A trainer rank leaves. If nothing but NCCL may carry what it published, its GPU stays open for that.
  void Inherit(std::shared_ptr<transport::GpuContext> context);
  void Collect(Scrape& scrape) const;
  // Adds what the node knows.
  void Observe(pb::SyncState& state) const;

  const Services& services() const { return services_; }
  const Account& account() const { return account_; }
  update::EngineServices parts() { return {distribution_, trainer_store_, piece_server_, offloads_}; }
  publish::PieceServer& piece_server() { return piece_server_; }
  transport::GpuContexts& gpu_contexts() { return sync_context_->gpus; }
  const std::shared_ptr<transport::SyncContext>& sync_context() const { return sync_context_; }
  FallbackReasons& fallbacks() { return fallbacks_; }
  Stats& stats() { return stats_; }
  CoordinatorClient& coordinator() { return coordinator_; }
  // Raised by Close.
  Interrupt& closing() { return sync_context_->closing; }

 private:
  std::shared_ptr<transport::Peer> Dial(const std::string& address);
  // Closes idle sessions, and frees the buffers.
  void ReleaseTransport();
  pb::NodeHello Hello();
  void OnDirective(const pb::Directive& directive);
  void OnCommit(const pb::CommitRecord& commit);
  void OnRetain(const pb::Retain& retain);

  const Services services_;
  const Account account_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<const Spec> spec_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, ReplicaVersion> replica_versions_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, update::Lookahead*> lookaheads_ ABSL_GUARDED_BY(mutex_);
  pb::CommitRecord last_commit_ ABSL_GUARDED_BY(mutex_);
  std::atomic<uint64_t> version_ = 0;  // Of the last Retain.
  Stats stats_;
  FallbackReasons fallbacks_;
  const std::shared_ptr<transport::SyncContext> sync_context_;
  std::set<std::shared_ptr<transport::GpuContext>> inherited_ ABSL_GUARDED_BY(mutex_);
  const std::unique_ptr<transport::Network> network_;
  publish::TrainerStore trainer_store_;
  publish::PieceServer piece_server_{account_, trainer_store_, &sync_context_->outgoing};
  Distribution distribution_;
  distribute::Relay relay_{distribution_};
  update::OffloadCache offloads_;
  CoordinatorClient coordinator_;  // Last, as its thread uses the rest.
};

}  // namespace weightsync::node
