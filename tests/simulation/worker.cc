#include "tests/simulation/worker.h"

#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

pb::Join IdentityOf(const Worker::Options& options) {
  pb::Join join;
  join.set_sync(kSync);
  join.set_replica(options.replica);
  join.set_rank(options.sharding.rank);
  join.set_world_size(options.sharding.world_size);
  return join;
}

}  // namespace

Worker::Worker(Cluster& cluster, const Options& options, Signal& finished)
    : process_(Scheduler::current()->AddProcess(options.name)),
      rank_(options.sharding.rank),
      client_(HostOn(cluster, options.node), IdentityOf(options), MakeRole(options)),
      calls_(cluster.observed(), client_,
             [this] { return std::max(process_.frozen_until, agent_process_->frozen_until); }),
      finished_(finished) {
  if (trainer_ != nullptr) trainer_judge_ = std::make_unique<TrainerJudge>(calls_, *trainer_);
  if (engine_ != nullptr) engine_judge_ = std::make_unique<EngineJudge>(calls_, *engine_, options.replica);
  Note("starts ", options.name, " on ", Cluster::AddressOf(options.node),
       engine_ != nullptr ? absl::StrCat(", with ", NameOf(options.target)) : "");
  Scheduler::current()->Spawn(process_, [this] { Run(); });
}

RoleDouble& Worker::MakeRole(const Options& options) {
  if (options.replica.empty())
    return *(trainer_ = std::make_unique<TrainerDouble>(options.sharding, options.weights));
  // The cut stands in for a further draw, on which all the ranks of a replica must agree.
  const bool has_before_update = options.sharding.cut != Sharding::Cut::kColumns;
  engine_ =
      std::make_unique<EngineDouble>(options.sharding, options.weights, options.target, has_before_update);
  return *engine_;
}

ClientDouble::Host Worker::HostOn(Cluster& cluster, int node) {
  return {.dial = [this, &cluster, node]() -> std::shared_ptr<SocketDouble> {
            Agent* agent = cluster.agent(node);
            if (agent == nullptr) return nullptr;
            agent_process_ = &agent->process();
            return agent->Accept();
          },
          .on_end = [&cluster](uint64_t token) { cluster.observed().deaths.emplace(token, Now()); }};
}

void Worker::Run() {
  client_.Rejoin();
  while (!ended()) {
    if (!started_.Await([this] { return task_ != nullptr || ended(); }, Now() + ClientDouble::kRejoinEvery))
      client_.Rejoin();
    if (!busy()) continue;
    task_(*this);
    task_ = nullptr;
    finished_.Notify();
  }
  finished_.Notify();
}

void Worker::Start(Task task) {
  if (ended()) return;
  task_ = std::move(task);
  started_.Notify();
}

void Worker::Kill() {
  if (!ended()) Note("kills ", process_.name);
  client_.Kill();
  started_.Notify();
  finished_.Notify();
}

}  // namespace weightsync::simulation
