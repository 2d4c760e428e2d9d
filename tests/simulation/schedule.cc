#include "tests/simulation/schedule.h"

#include "tests/simulation/faults.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

// Calls that a fault has broken must time out first, and the jobs are idle between calls.
constexpr Duration kRecovery = 10 * kTimeout;

bool Eventually(Duration limit, const std::function<bool()>& holds) {
  for (const Time deadline = Now() + limit; !holds(); Sleep(50ms)) {
    if (Now() > deadline) return false;
  }
  return true;
}

bool HoldsSnapshot(Agent& agent, uint64_t version) {
  const auto stored = agent.syncs().FindNode(kSync).value()->piece_server().blocks();
  return std::ranges::all_of(stored->blocks, [&](const StoredBlock& block) {
    absl::ReaderMutexLock lock(&block.copies->mutex);
    return block.copies->current.version == version;
  });
}

// The last commit, if its bytes and a record of it have outlasted the faults.
const Observations::Committed* KeptCommit(World& world) {
  const Observations& observed = world.observed();
  const Observations::Committed* last = observed.last_commit;
  if (last == nullptr || !last->record.stored() || world.trainer_replaced() >= last->opened ||
      observed.commits.rbegin()->first.first != last->record.version())
    return nullptr;
  for (const std::string& address : last->record.nodes()) {
    Agent& agent = *world.cluster().agent(Cluster::NodeAt(address));
    // A delivered snapshot yields to memory that a call cannot do without.
    if (agent.started() > last->opened ||
        (world.ShortOfMemorySince(last->opened) && !HoldsSnapshot(agent, last->record.version())))
      return nullptr;
  }
  for (int node = 0; node < world.cluster().nodes(); ++node) {
    const pb::CommitRecord& seen = world.cluster().agent(node)->commit_seen();
    if (seen.version() == last->record.version() && seen.incarnation() == last->record.incarnation())
      return last;
  }
  return nullptr;
}

bool AllHold(World& world, uint64_t version, Time since) {
  return std::ranges::all_of(world.replicas(),
                             [&](const Job* replica) { return replica->VersionSince(since) >= version; });
}

void RequireCatchingUpWithoutTrainer(World& world) {
  const Observations::Committed* kept = KeptCommit(world);
  if (kept == nullptr) return;
  const uint64_t version = kept->record.version();
  Note("expects every replica, and a new one, to take version ", version, " while the trainer is idle");
  const Time start = Now();
  world.AddReplica();
  Require(Eventually(kRecovery, [&] { return KeptCommit(world) != kept || AllHold(world, version, start); }),
          "version ", version, " is kept, and some replica cannot get it without the trainer.");
  Reach(kJoinerWithoutTrainer, KeptCommit(world) == kept);
}

void RequireAllCurrent(World& world) {
  Note("expects a new version, on every replica");
  const Time start = Now();
  Require(Eventually(kRecovery, [&] { return world.trainer().VersionSince(start) != 0; }),
          "the faults are over, and the trainer cannot publish.");
  const uint64_t version = world.trainer().VersionSince(start);
  Require(Eventually(kRecovery, [&] { return AllHold(world, version, start); }),
          "the faults are over, and some replica does not reach version ", version, ".");
}

void RequireMemoryReturned(World& world) {
  Note("expects the agents to free all memory");
  std::string holders;
  const auto all_free = [&] {
    holders.clear();
    for (int node = 0; node < world.cluster().nodes(); ++node) {
      for (const auto& [tag, owner, bytes] : world.cluster().agent(node)->ledger().Holdings(kSync))
        absl::StrAppend(&holders, " ", owner, " on ", Cluster::AddressOf(node), ".");
    }
    return holders.empty();
  };
  const bool freed = Eventually(2 * kTimeout, all_free);
  Require(freed, "the sync has no members, and memory is still held by:", holders);
  Reach(kReleased);
}

void RunPhases(World& world) {
  const Duration faulty = Dice().OneIn(12) ? 10s : 3s;
  const Time faults_end = Now() + faulty;
  const bool idles = Dice().OneIn(3);
  Scheduler::current()->Spawn(*Scheduler::current()->running()->process, [&world, idles, faulty] {
    Sleep(faulty / 4 + Dice().UpTo(faulty / 2));
    world.trainer().set_paused(idles);
  });
  InjectFaults(world, faults_end);
  SleepUntil(faults_end);
  world.SetMemoryLimit(0);
  if (idles) RequireCatchingUpWithoutTrainer(world);
  world.trainer().set_paused(false);
  RequireAllCurrent(world);
  world.KillJobs();
  if (Dice().OneIn(4)) RequireMemoryReturned(world);
  for (int node = 0; node < world.cluster().nodes(); ++node) world.cluster().Kill(node);
}

}  // namespace

Coverage RunSchedule(uint64_t seed) {
  reached.reset();
  Scheduler scheduler(seed);
  std::optional<World> world;
  scheduler.Spawn(scheduler.AddProcess("schedule"), [&] { RunPhases(world.emplace()); });
  scheduler.Run();
  return reached;
}

}  // namespace weightsync::simulation
