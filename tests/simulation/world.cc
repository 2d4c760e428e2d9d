#include "tests/simulation/world.h"

#include "absl/strings/substitute.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

// Without verification, nothing mends what a wrong delta does.
std::string RandomSpec(int64_t verify_every) {
  Random& dice = Dice();
  const int kind = dice.Below(8);
  const bool adamw = kind == 0 && verify_every == 1;
  const bool full = kind == 1 || kind == 2;
  const int min_replicas = dice.Below(2);
  const char* keep_base = dice.OneIn(5) ? "Always" : "Auto";
  const int full_every = !full && dice.OneIn(8) ? 2 : 0;

  const char* audit = dice.OneIn(8) ? "Periodic" : "Never";
  const char* reject = dice.OneIn(2) ? "null" : "false";  // Only an unscreened version streams unread.
  return absl::Substitute(
      R"("rollouts": [{"name": "default", "minReplicas": $0, "keepBase": "$1"}], )"
      R"("transfer": {"mode": "$2", "detector": "$3", "fullEvery": $4, "timeout": "$5"}, )"
      R"("checker": {"verifyEvery": $6, "audit": "$7", "auditEvery": 2, "rejectNonFinite": $8})",
      min_replicas, keep_base, full ? "Full" : "Delta", adamw ? "AdamW" : "Snapshot", full_every,
      ToString(kTimeout), verify_every, audit, reject);
}

}  // namespace

World::World() : spec_(RandomSpec(Dice().OneIn(4) ? 0 : 1)) {
  chronicle_.spec = ParseSpec("{" + spec_ + "}").value();
  Note("has the spec ", spec_);
  Configure(Dice().Below(cluster_.nodes()), 0, {});
  for (int node = 0; node < cluster_.nodes(); ++node) cluster_.Start(node, /*disk=*/true);
  trainer_ = &Launch(RandomShape(""));
  for (int replicas = (eager_ ? 1 : 2) + Dice().Below(2); replicas > 0; --replicas) AddReplica();
}

void World::Configure(int coordinator, int64_t memory_limit, Duration spread) {
  Note("makes ", Cluster::AddressOf(coordinator), " the coordinator, with a memory limit of ", memory_limit);
  memory_limit_ = memory_limit;
  const std::string limit =
      memory_limit == 0 ? "" : absl::StrCat(R"(, "hostMemory": {"limit": ")", memory_limit, R"("})");
  cluster_.Configure(absl::StrCat("{", spec_, limit, "}"), coordinator, spread);
}

void World::Respecify(Duration spread) {
  spec_ = RandomSpec(chronicle_.spec.verify_every);
  chronicle_.respecified = true;
  Note("has the spec ", spec_);
  Configure(cluster_.coordinator(), memory_limit_, spread);
}

Job::Shape World::RandomShape(std::string replica) const {
  const bool trainer = replica.empty();
  Job::Shape shape{std::move(replica), static_cast<Sharding::Cut>(Dice().Below(trainer ? 3 : 2))};
  shape.eager = eager_;
  int world_size = 1 + Dice().Below(trainer ? 3 : 2);
  // Replicas relay only to those of their own layout.
  if (!trainer && !replicas_.empty() && !Dice().OneIn(4)) {
    shape.cut = replicas_.front()->shape().cut;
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
  job.Touch();
  if (overlap == Duration::zero()) job.Kill();
  Job& next = Launch(std::move(shape));
  next.Touch();
  (job.trainer() ? trainer_ : *std::ranges::find(replicas_, &job)) = &next;
  if (job.trainer()) trainer_replaced_ = Now() + overlap;
  Sleep(overlap);
  job.Kill();
}

void World::KillJobs() {
  for (Job& job : jobs_) job.Kill();
}

}  // namespace weightsync::simulation
