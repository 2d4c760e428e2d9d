#include "tests/simulation/faults.h"

#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

constexpr Duration kMeanGap = 750ms;
// A node that has lost its coordinator has tried again by then.
constexpr Duration kReconnect = 600ms;

// How long a fault lasts. Most end before any call times out.
Duration Outage() { return Dice().UpTo(Dice().OneIn(3) ? 2 * kTimeout : 500ms); }

int AnyNode(World& world) { return Dice().Below(world.cluster().nodes()); }

int NodeOrCoordinator(World& world) {
  return Dice().OneIn(2) ? world.cluster().coordinator() : AnyNode(world);
}

// The relay of the next node to begin a round, or any node if none with a relay does soon.
int NextRelay(World& world) {
  Observations& observed = world.observed();
  observed.relay_named.Wait(Now() + 1s);
  return observed.relay.empty() ? AnyNode(world) : Cluster::NodeAt(observed.relay);
}

// Prefers a replica that is inside a call, and marks it as faulted.
Job& PickReplica(World& world) {
  Job* replica = Dice().Pick(world.replicas());
  for (int tries = 0; tries < 4 && !replica->busy(); ++tries) replica = Dice().Pick(world.replicas());
  replica->MarkFaulted();
  return *replica;
}

void Freeze(Process& process) {
  const Duration outage = Outage();
  Note("freezes ", process.name, " for ", ToString(outage));
  process.frozen_until = std::max(process.frozen_until, Now() + outage);
  Sleep(outage);
}

void KillRank(Job& job) { Dice().Pick(job.workers())->Kill(); }
void FreezeRank(Job& job) { Freeze(Dice().Pick(job.workers())->process()); }
void Restart(World& world, Job& job) { world.Replace(job, Dice().OneIn(2) ? Duration() : Outage()); }

void MakeEngineRaise(World& world) {
  EngineDouble& engine = Dice().Pick(PickReplica(world).workers())->engine();
  engine.FailNext(Dice().OneIn(4) ? EngineDouble::Failure::kInAfterUpdate
                                  : EngineDouble::Failure::kInWriteOrLoad);
}

void KillAgent(World& world, int node) {
  world.cluster().Kill(node);
  Sleep(Outage());
  const bool disk = !Dice().OneIn(4);
  world.observed().may_reuse_versions |= !disk;
  world.cluster().Start(node, disk);
}

void FreezeAgent(World& world, int node) {
  if (const Agent* agent = world.cluster().agent(node)) Freeze(agent->process());
}

void Partition(World& world) {
  const int node = NodeOrCoordinator(world);
  const Duration outage = Outage();
  const bool one_way = Dice().OneIn(4);
  const int only = Dice().OneIn(2) ? AnyNode(world) : node;
  Note("cuts ", Cluster::AddressOf(node), " off from ", only == node ? "all" : Cluster::AddressOf(only),
       one_way ? ", outwards," : "", " for ", ToString(outage));
  for (int other = 0; other < world.cluster().nodes(); ++other) {
    if (other == node || (only != node && other != only)) continue;
    world.cluster().network().BlockUntil(node, other, Now() + outage);
    if (!one_way) world.cluster().network().BlockUntil(other, node, Now() + outage);
  }
  Sleep(outage);
}

void ResetConnections(World& world) {
  const int first = AnyNode(world);
  const int second = NodeOrCoordinator(world);
  const Duration lag = Outage();
  Note("breaks the connections of ", Cluster::AddressOf(first), " with ", Cluster::AddressOf(second),
       ", which learns of it after ", ToString(lag));
  world.cluster().network().Reset(first, second, lag);
  Sleep(lag);
}

// A node gives a new connection up while its hello is on the way, and the next connection overtakes it.
void DelayHello(World& world) {
  NetworkDouble& network = world.cluster().network();
  const int node = AnyNode(world);
  const int coordinator = world.cluster().coordinator();
  const Time arrival = Now() + 2 * kReconnect + Outage();
  Note("holds up the next hello of ", Cluster::AddressOf(node), " for ", ToString(arrival - Now()));
  network.BlockUntil(node, coordinator, arrival);
  network.Reset(node, coordinator, {});
  Sleep(kReconnect);
  network.Reset(node, coordinator, {});
  network.Unblock(node, coordinator);
  SleepUntil(arrival);
}

// As when a job is taken for dead and started again, and its old ranks then come back.
void RestartBehindPartition(World& world) {
  Job& job = Dice().OneIn(2) ? world.trainer() : PickReplica(world);
  const int node = Dice().Pick(job.shape().nodes);
  const int coordinator = world.cluster().coordinator();
  const Duration outage = Outage();
  Note("cuts ", Cluster::AddressOf(node), " off from the coordinator for ", ToString(outage));
  world.cluster().network().Reset(coordinator, node, {});
  world.cluster().network().BlockUntil(node, coordinator, Now() + outage);
  world.Replace(job, outage + 500ms);
}

// The agents are told one by one, so for a while there are two coordinators.
void MoveCoordinator(World& world) {
  const Duration spread = Outage();
  world.observed().may_reuse_versions = true;
  world.Configure(AnyNode(world), spread);
  Sleep(spread);
}

void ChangeSpec(World& world) {
  const Duration spread = Outage();
  world.ChangeSpec(spread);
  Sleep(spread);
}

void ShrinkBudget(World& world) {
  // From too little for a window to room for a few windows, the plans, a store and some deltas.
  world.SetMemoryLimit(1 + Dice().Below(32 << 10));
  Sleep(Dice().UpTo(2 * kTimeout));
  world.SetMemoryLimit(0);
}

template <Time NetworkDouble::Weather::*kUntil>
void DegradeNetwork(World& world) {
  Time& until = world.cluster().network().weather().*kUntil;
  until = std::max(until, Now() + Dice().UpTo(kTimeout));
  SleepUntil(until);
}

struct Fault {
  const char* name;
  bool of_engine;
  // Returns once the fault has been healed.
  void (*run)(World&);
};

constexpr Fault kFaults[] = {
    {"an engine rank dies", true, [](World& world) { KillRank(PickReplica(world)); }},
    {"an engine rank freezes", true, [](World& world) { FreezeRank(PickReplica(world)); }},
    {"an engine raises", true, MakeEngineRaise},
    {"an engine's memory changes", true,
     [](World& world) {
       if (world.observed().spec.verify_every == 1) PickReplica(world).MakeOneRankDiverge();
     }},
    {"a replica restarts", true, [](World& world) { Restart(world, PickReplica(world)); }},
    {"a replica joins", true, [](World& world) { world.AddReplica(); }},
    {"a replica leaves", true,
     [](World& world) {
       if (world.replicas().size() > 1) world.RemoveReplica(PickReplica(world));
     }},
    {"a trainer rank dies", false, [](World& world) { KillRank(world.trainer()); }},
    {"a trainer rank freezes", false, [](World& world) { FreezeRank(world.trainer()); }},
    {"a trainer rank is a step ahead", false, [](World& world) { world.trainer().MakeOneRankDiverge(); }},
    {"the trainer restarts", false, [](World& world) { Restart(world, world.trainer()); }},
    {"an agent dies", false, [](World& world) { KillAgent(world, NodeOrCoordinator(world)); }},
    {"an agent freezes", false, [](World& world) { FreezeAgent(world, NodeOrCoordinator(world)); }},
    {"a relay dies", false, [](World& world) { KillAgent(world, NextRelay(world)); }},
    {"a relay freezes", false, [](World& world) { FreezeAgent(world, NextRelay(world)); }},
    {"the coordinator moves", false, MoveCoordinator},
    {"the spec changes", false, ChangeSpec},
    {"the budget shrinks", false, ShrinkBudget},
    {"a node's memory is taken", false, [](World& world) { world.TakeMemory(AnyNode(world), Outage()); }},
    {"a relay's memory is taken", false, [](World& world) { world.TakeMemory(NextRelay(world), Outage()); }},
    {"the network parts", false, Partition},
    {"connections break", false, ResetConnections},
    {"a hello is overtaken", false, DelayHello},
    {"a job restarts behind a partition", false, RestartBehindPartition},
    {"messages are slow", false, DegradeNetwork<&NetworkDouble::Weather::delays>},
    {"messages come twice", false, DegradeNetwork<&NetworkDouble::Weather::duplicates>},
    {"frames are damaged", false, DegradeNetwork<&NetworkDouble::Weather::damage>},
};

// Each schedule has only a few kinds of fault. With all at once, few calls would get far enough to go wrong.
std::vector<const Fault*> PickKinds() {
  const bool engines_only = Dice().OneIn(6);
  std::vector<const Fault*> kinds;
  for (size_t count = 2 + Dice().Below(4); kinds.size() < count;) {
    const Fault& fault = Dice().Pick(kFaults);
    // Engines' faults have schedules of their own, so the others get more of the rest.
    if (engines_only ? fault.of_engine : !fault.of_engine || Dice().OneIn(2)) kinds.push_back(&fault);
  }
  return kinds;
}

}  // namespace

void InjectFaults(World& world, Time until) {
  Scheduler& scheduler = *Scheduler::current();
  const std::vector<const Fault*> kinds = PickKinds();
  std::vector<Thread*> faults;
  for (int count = 2 + Dice().Below((until - Now()) / kMeanGap * 2); count > 0; --count) {
    faults.push_back(&scheduler.Spawn(*scheduler.running()->process, [&] {
      Sleep(Dice().UpTo(until - Now()));
      if (!Dice().OneIn(4)) {
        world.observed().triggers[static_cast<Observations::Trigger>(Dice().Below(4))].Wait(until);
        Sleep(Dice().UpTo(8ms));
      }
      const Fault& fault = *Dice().Pick(kinds);
      Note("FAULT: ", fault.name);
      world.observed().only_engine_faults &= fault.of_engine;
      fault.run(world);
    }));
  }
  for (Thread* fault : faults) scheduler.Join(*fault);
}

}  // namespace weightsync::simulation
