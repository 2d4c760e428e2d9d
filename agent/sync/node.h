#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "agent/sync/detours.h"
#include "agent/sync/link.h"
#include "agent/sync/lookahead.h"
#include "agent/sync/origin.h"
#include "agent/sync/relay.h"
#include "agent/sync/shelf.h"
#include "agent/sync/sink.h"
#include "agent/sync/source.h"
#include "agent/sync/stats.h"
#include "agent/sync/suppliers.h"
#include "agent/transport/chooser.h"
#include "agent/transport/nccl_sender.h"
#include "common/spec.h"
#include "common/timer.h"
#include "control.pb.h"

namespace weightsync {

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
  Ledger& ledger;
  ThreadPool& pool;
  Timer& timer;
  const HostKernels& kernels;
  Transport& transport;
  VersionRecord& versions;
  Gpus& gpus;
  int64_t link_rate = 0;  // See LinkGauge.
  // False if the agent has TLS, and nobody has said that weights may cross the network without it.
  bool trusted_fabric = true;
};

// One sync on one node: everything that its ranks there share. Thread-safe.
class Node {
 public:
  Node(const Services& services, const std::string& sync, const std::string& address,
       const std::string& coordinator, const Spec& spec);
  ~Node();

  const std::string& address() const { return sink_context_.node; }
  std::shared_ptr<const Spec> spec() const;
  void SetSpec(const Spec& spec);
  // Fails every call and stream, now and later.
  void Close(const absl::Status& cause);

  absl::StatusOr<std::unique_ptr<Window>> CreateWindow(const std::string& owner, const pb::Join& join);

  // It hears of every commit, until it is replaced with null.
  void SetLookahead(uint64_t member, Lookahead* lookahead);

  // What an engine rank on this node holds, for the metrics; nothing once it has left.
  void SetStanding(uint64_t member, const std::optional<Standing>& standing);
  // A trainer rank leaves. If nothing but NCCL may carry what it published, its GPU stays open for that.
  void Inherit(std::shared_ptr<Seat> seat);
  void Collect(Scrape& scrape) const;
  // Adds what the node knows.
  void Observe(pb::SyncState& state) const;

  const VersionRecord& versions() const { return services_.versions; }
  const Account& account() const { return account_; }
  ThreadPool& pool() { return services_.pool; }
  Gpus& gpus() { return services_.gpus; }
  Seats& seats() { return seats_; }
  NcclSender& nccl() { return nccl_; }
  Detours& detours() { return detours_; }
  Stats& stats() { return stats_; }
  Source& source() { return source_; }
  Base& base() { return base_; }
  Shelf& shelf() { return shelf_; }
  Origin& origin() { return origin_; }
  // What other nodes ask: the origin, or the relay.
  Supplier& supplier() { return supplier_; }
  const SinkContext& sink_context() const { return sink_context_; }
  Link& link() { return link_; }
  // Raised by Close.
  Interrupt& closing() { return closing_; }

 private:
  std::shared_ptr<Supplier> Dial(const std::string& address);
  std::shared_ptr<Supplier> DialRelay(const std::string& address);
  Duration relay_patience() const { return RelayPatience(spec()->timeout); }
  bool AllowsNccl() const { return services_.trusted_fabric || spec()->transport == Spec::Transport::kNccl; }
  void OnDirective(const pb::Directive& directive);

  const Services services_;
  const Account account_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<const Spec> spec_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Interrupt> rerouting_ ABSL_GUARDED_BY(mutex_) = std::make_shared<Interrupt>();
  std::map<uint64_t, Standing> standings_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Lookahead*> lookaheads_ ABSL_GUARDED_BY(mutex_);
  std::atomic<uint64_t> committed_ = 0;
  Interrupt closing_;
  Stats stats_;
  Detours detours_;
  Seats seats_;
  std::set<std::shared_ptr<Seat>> inherited_ ABSL_GUARDED_BY(mutex_);
  NcclSender nccl_{seats_, [this] { return AllowsNccl(); }};
  const ChooserContext chooser_context_;
  Holdings holdings_;
  Source source_;
  Origin origin_;
  History history_;
  Inbox inbox_;
  Depot depot_;
  Base base_;
  Relay relay_;
  NodeSupplier supplier_;
  Shelf shelf_;
  const SinkContext sink_context_;
  Link link_;  // Last, as its thread uses the rest.
};

}  // namespace weightsync
