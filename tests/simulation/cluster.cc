#include "tests/simulation/cluster.h"

#include "agent/server/session.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

constexpr int64_t kAgentMemory = int64_t{1} << 30;
constexpr int kPoolThreads = 1;

}  // namespace

class NoGpusDouble final : public gpu::Gpus {
 public:
  std::shared_ptr<const Opening> Open(const std::string&) override { Fail("no rank has named a GPU."); }
};

// The part of the saved state that outlasts an agent.
class DiskDouble final : public node::VersionRecord {
 public:
  explicit DiskDouble(uint64_t& highest) : highest_(highest) {}

  uint64_t Highest(const std::string&) const override { return highest_; }
  void Note(const std::string&, uint64_t version) override { highest_ = std::max(highest_, version); }

 private:
  uint64_t& highest_;
};

struct Agent::Parts {
  explicit Parts(Agent& agent)
      : transport(agent.cluster_, agent),
        disk(agent.highest_),
        syncs({agent.ledger_, pool, timer, kernels::CpuKernels(), transport, disk, gpus}, *state) {}

  ThreadPool pool{kPoolThreads};
  Timer timer;
  TransportDouble transport;
  DiskDouble disk;
  NoGpusDouble gpus;
  const std::unique_ptr<server::SavedState> state = server::SavedState::Open({}).value();
  Counters counters;
  server::Syncs syncs;
};

Agent::Agent(Cluster& cluster, int node, const pb::Configuration& configuration, uint64_t saved)
    : cluster_(cluster),
      node_(node),
      process_(Scheduler::current()->AddProcess(Cluster::AddressOf(node))),
      highest_(saved),
      ledger_(kAgentMemory) {
  Scheduler::current()->Spawn(process_, [this, configuration] {
    auto parts = std::make_unique<Parts>(*this);
    const absl::Status configured = parts->syncs.Configure(configuration);
    Require(configured.ok(), configured.message());
    parts_ = std::move(parts);
    changed_.Notify();

    changed_.Await([this] { return killed(); });
    parts_->syncs.Close();
    changed_.Await([this] { return spawned_ == 0; });
    parts_.reset();
    Require(ledger_.Held(kSync) == 0, "the agent has ended, and its ledger still counts some memory.");
  });
}

Agent::~Agent() = default;

server::Syncs& Agent::syncs() { return parts_->syncs; }

CoordinatorJudge& Agent::JudgeOf(const std::shared_ptr<server::CoordinatorHost>& coordinator) {
  return judges_.try_emplace(coordinator, cluster_.observed(), *coordinator, process_).first->second;
}

void Agent::Spawn(std::function<void()> work) {
  ++spawned_;
  Scheduler::current()->Spawn(process_, [this, work = std::move(work)] {
    changed_.Await([this] { return parts_ != nullptr; });
    work();
    if (--spawned_ == 0 && killed()) changed_.Notify();
  });
}

void Agent::Configure(const pb::Configuration& configuration) {
  Spawn([this, configuration] {
    // It is refused if a later one has overtaken it.
    syncs().Configure(configuration).IgnoreError();
  });
}

std::shared_ptr<SocketDouble> Agent::Accept() {
  auto socket = std::make_shared<SocketDouble>();
  sockets_.push_back(socket);
  Spawn([this, socket] {
    server::RunSession(std::make_shared<window::Channel>(Descriptor(socket->descriptor())),
                       {parts_->syncs, nullptr, parts_->counters});
  });
  return socket;
}

void Agent::Kill() {
  process_.killed = true;
  cluster_.network().Unplug(node_);
  for (const std::weak_ptr<SocketDouble>& held : sockets_) {
    if (const std::shared_ptr<SocketDouble> socket = held.lock()) socket->Shutdown();
  }
  changed_.Notify();
}

Cluster::Cluster(int nodes, Observations& observed)
    : observed_(observed), configurations_(nodes), saved_(nodes), running_(nodes) {}

std::string Cluster::AddressOf(int node) { return absl::StrCat("node", node); }

int Cluster::NodeAt(const std::string& address) { return address.back() - '0'; }

void Cluster::Configure(const std::string& spec, int coordinator, Duration spread) {
  coordinator_ = coordinator;
  pb::Configuration configuration;
  configuration.set_generation(++generation_);
  pb::SyncConfiguration& sync = (*configuration.mutable_syncs())[kSync];
  sync.set_spec(spec);
  sync.set_coordinator(AddressOf(coordinator));
  for (int node = 0; node < nodes(); ++node) {
    configuration.set_node(AddressOf(node));
    configurations_[node] = configuration;
    if (agent(node) == nullptr) continue;
    Visit(node, Now() + Dice().UpTo(spread), [configuration](Agent* agent) {
      if (agent != nullptr && !agent->killed()) agent->Configure(configuration);
    });
  }
}

void Cluster::Start(int node, bool disk) {
  if (running_[node] != nullptr) return;
  Note("starts ", AddressOf(node), disk ? "" : " with no saved state");
  running_[node] = &agents_.emplace_back(*this, node, configurations_[node], disk ? saved_[node] : 0);
}

void Cluster::Kill(int node) {
  Agent* agent = std::exchange(running_[node], nullptr);
  if (agent == nullptr) return;
  Note("kills ", AddressOf(node));
  saved_[node] = agent->highest();
  agent->Kill();
}

void Cluster::Visit(int node, Time when, std::function<void(Agent*)> visit) {
  Scheduler::current()->Spawn(process_, [this, node, when, visit = std::move(visit)]() mutable {
    SleepUntil(when);
    Agent* there = agent(node);
    if (there == nullptr) return visit(nullptr);
    there->Spawn([there, visit = std::move(visit)] { visit(there); });
  });
}

}  // namespace weightsync::simulation
