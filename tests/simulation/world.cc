#include "tests/simulation/world.h"

#include "absl/strings/substitute.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

std::string RandomSpec(int64_t verify_every, bool lora) {
  Random& dice = Dice();
  const int kind = dice.Below(8);
  // AdamW may miss a change, and only verification repairs that.
  const bool adamw = kind == 0 && verify_every == 1;
  const bool full = kind == 1 || kind == 2;
  const int min_replicas = dice.Below(2);
  const char* host_copy = dice.OneIn(5) ? "Always" : dice.OneIn(5) ? "Never" : "Auto";
  const int full_every = !full && dice.OneIn(8) ? 2 : 0;

  const char* audit = dice.OneIn(8) ? "Periodic" : "Never";
  const char* scope = lora && dice.OneIn(2) ? "Adapter" : "All";
  // Only a version that is not screened for NaNs can be committed before the trainer has been read.
  const char* reject = dice.OneIn(2) ? "null" : "false";
  return absl::StrCat(
      absl::Substitute(R"("rollouts": [{"name": "default", "minReplicas": $0, "keepBase": "$1"}], )",
                       min_replicas, host_copy),
      absl::Substitute(R"("transfer": {"mode": "$0", "detector": "$1", "fullEvery": $2, "timeout": "$3"}, )",
                       full ? "Full" : "Delta", adamw ? "AdamW" : "Snapshot", full_every, ToString(kTimeout)),
      absl::Substitute(R"("lora": {"mode": "$0"}, )", lora ? "Adapter" : "None"),
      absl::Substitute(R"("checker": {"verifyEvery": $0, "audit": "$1", "auditEvery": 2, "scope": "$2", )"
                       R"("rejectNonFinite": $3})",
                       verify_every, audit, scope, reject));
}

std::string FirstSpec() {
  const bool lora = Dice().OneIn(5);
  return RandomSpec(Dice().OneIn(4) ? 0 : 1, lora);
}

Spec Parsed(const std::string& fields) { return ParseSpec("{" + fields + "}").value(); }

}  // namespace

World::World() : spec_(FirstSpec()), observed_(Dice().Next(), Parsed(spec_)) {
  NoteSpec();
  if (Dice().OneIn(6)) {
    // Room for a node's windows and plans, and for none, some or all of what else it would hold.
    memory_limit_ = (6 << 10) + Dice().Below(26 << 10);
    observed_.only_engine_faults = false;
  }
  Configure(Dice().Below(cluster_.nodes()), {});
  for (int node = 0; node < cluster_.nodes(); ++node) cluster_.Start(node, /*disk=*/true);
  trainer_ = &Launch(RandomShape(""));
  for (int replicas = (eager_ ? 1 : 2) + Dice().Below(2); replicas > 0; --replicas) AddReplica();
}

void World::Configure(int coordinator, Duration spread) {
  Note("makes ", Cluster::AddressOf(coordinator), " the coordinator, with a memory limit of ", memory_limit_);
  const std::string limit =
      memory_limit_ == 0 ? "" : absl::StrCat(R"(, "hostMemory": {"limit": ")", memory_limit_, R"("})");
  cluster_.Configure(absl::StrCat("{", spec_, limit, "}"), coordinator, spread);
}

void World::SetMemoryLimit(int64_t bytes) {
  if (std::exchange(memory_limit_, bytes) == bytes) return;
  last_shortage_ = Now();
  Configure(cluster_.coordinator(), {});
}

void World::TakeMemory(int node, Duration duration) {
  bool returned = false;
  Signal changed;
  cluster_.Visit(node, Now(), [&](Agent* agent) {
    if (agent != nullptr) {
      const int64_t evicted = Dice().OneIn(3) ? 0 : Dice().Below(16 << 10);
      const absl::StatusOr<Grant> grant =
          agent->ledger().Acquire(kSync, Tag::kChecker, "another call",
                                  std::max<int64_t>(1, agent->ledger().Headroom(kSync) + evicted));
      Note("takes all its memory: ", grant.status().ToString());
      Reach(kEvicted, grant.ok() && evicted > 0);
      Sleep(duration);
    }
    returned = true;
    changed.Notify();
  });
  changed.Await([&] { return returned; });
  last_shortage_ = Now();
}

void World::ChangeSpec(Duration spread) {
  spec_ = RandomSpec(observed_.spec.verify_every, observed_.lora());
  observed_.spec_changed = true;
  NoteSpec();
  Configure(cluster_.coordinator(), spread);
}

void World::NoteSpec() {
  Note("has the spec ", spec_);
  observed_.host_copy_forbidden |= Parsed(spec_).KeepBaseOf("default") == Spec::KeepBase::kNever;
}

Target World::RandomTarget() const {
  if (!Dice().OneIn(observed_.lora() ? 2 : 3)) return Target::kInPlace;
  // Under LoRA, a target with a place for the adapter would leave its loader nothing to do.
  constexpr std::array kWithLoader = {Target::kEmpty, Target::kPartial, Target::kLoaderFills};
  return kWithLoader.at(Dice().Below(observed_.lora() ? 2 : 3));
}

Job::Shape World::RandomShape(std::string replica) const {
  const bool trainer = replica.empty();
  Job::Shape shape{std::move(replica), static_cast<Sharding::Cut>(Dice().Below(trainer ? 3 : 2))};
  shape.eager = eager_;
  if (!trainer) shape.target = RandomTarget();
  int world_size = 1 + Dice().Below(trainer ? 3 : 2);
  // Replicas relay only to those of their own layout.
  if (!trainer && !replicas_.empty() && !Dice().OneIn(4)) {
    shape.cut = replicas_.front()->shape().cut;
    shape.target = replicas_.front()->shape().target;
    world_size = static_cast<int>(replicas_.front()->shape().nodes.size());
  }
  // Mostly the trainer has the first two nodes and the engines the rest, and sometimes they share.
  for (int rank = 0; rank < world_size; ++rank) {
    shape.nodes.push_back(Dice().OneIn(4) ? Dice().Below(cluster_.nodes())
                          : trainer       ? Dice().Below(2)
                                          : 2 + Dice().Below(cluster_.nodes() - 2));
  }
  return shape;
}

Job& World::Launch(Job::Shape shape) {
  std::string name = absl::StrCat(shape.replica.empty() ? "trainer" : shape.replica, ".", jobs_.size());
  return jobs_.emplace_back(cluster_, std::move(shape), std::move(name));
}

void World::AddReplica() { replicas_.push_back(&Launch(RandomShape(absl::StrCat("r", replicas_made_++)))); }

void World::RemoveReplica(Job& replica) {
  std::erase(replicas_, &replica);
  replica.Kill();
}

void World::Replace(Job& job, Duration overlap) {
  Job::Shape shape = Dice().OneIn(3) ? job.shape() : RandomShape(job.shape().replica);
  if (job.trainer()) shape.step = std::max<int64_t>(0, job.step() - Dice().Below(3));
  job.Retire();
  job.MarkFaulted();
  if (overlap == Duration::zero()) job.Kill();
  Job& next = Launch(std::move(shape));
  next.MarkFaulted();
  (job.trainer() ? trainer_ : *std::ranges::find(replicas_, &job)) = &next;
  if (job.trainer()) trainer_replaced_ = Now() + overlap;
  Sleep(overlap);
  job.Kill();
}

void World::KillJobs() {
  for (Job& job : jobs_) job.Kill();
}

}  // namespace weightsync::simulation
