#include "tests/simulation/job.h"

namespace weightsync::simulation {

Job::Job(Cluster& cluster, Shape shape, std::string name)
    : cluster_(cluster), shape_(std::move(shape)), name_(std::move(name)), workers_(shape_.nodes.size()) {
  StartMissingRanks();
  Scheduler::current()->Spawn(Scheduler::current()->AddProcess(name_), [this] {
    while (!ended_) trainer() ? Train() : Generate();
  });
}

bool Job::busy() const { return std::ranges::any_of(workers_, &Worker::busy); }

uint64_t Job::VersionSince(Time since) const {
  uint64_t least = UINT64_MAX;
  for (const Worker* worker : workers_) {
    const bool counts = !worker->ended() && worker->calls().version_asked() >= since;
    least = std::min(least, counts ? worker->calls().version() : 0);
  }
  return least;
}

void Job::Kill() {
  ended_ = true;
  for (Worker* worker : workers_) worker->Kill();
}

void Job::StartMissingRanks() {
  const int world_size = static_cast<int>(workers_.size());
  for (int rank = 0; rank < world_size && !retired_ && !ended_; ++rank) {
    if (workers_[rank] != nullptr && !workers_[rank]->ended()) continue;
    Worker::Options options{.name = absl::StrCat(name_, "/", rank),
                            .node = shape_.nodes[rank],
                            .replica = shape_.replica,
                            .sharding = {shape_.cut, world_size, rank},
                            .target = shape_.target,
                            .weights = cluster_.observed().training.At(step_)};
    if (!trainer() && Dice().OneIn(2)) {
      for (Tensor& tensor : options.weights) Scramble(tensor, Dice());
    }
    workers_[rank] = &all_workers_.emplace_back(cluster_, options, changed_);
  }
}

void Job::OnEveryRank(const Worker::Task& task) {
  StartMissingRanks();
  for (Worker* worker : workers_) worker->Start(task);
  changed_.Await([this] { return !busy(); });
}

int Job::TakeDivergingRank() {
  return std::exchange(diverge_, false) ? Dice().Below(std::ssize(workers_)) : -1;
}

void Job::Idle(Duration duration) {
  changed_.Await([this] { return ended_; }, Now() + duration);
}

void Job::Train() {
  // The weights move on at once, so only what the nodes have kept can serve the last version.
  OnEveryRank([step = ++step_](Worker& worker) { worker.trainer_judge().Train(step); });
  Idle(100ms + Dice().UpTo(700ms));
  for (; paused_ && !ended_; StartMissingRanks()) Idle(ClientDouble::kRejoinEvery);

  OnEveryRank([ahead = TakeDivergingRank(), step = step_](Worker& worker) {
    const int64_t own = step + (worker.rank() == ahead ? 1 : 0);
    worker.trainer_judge().Train(own);
    Sleep(Dice().UpTo(10ms));
    worker.trainer_judge().Publish(own);
  });
  if (Dice().OneIn(8)) OnEveryRank([](Worker& worker) { worker.trainer_judge().Wait(); });
  if (Dice().OneIn(6)) OnEveryRank([](Worker& worker) { worker.trainer_judge().Serve(400ms); });
}

void Job::Generate() {
  Idle(Dice().OneIn(10) ? Dice().UpTo(2s) : shape_.eager ? 50ms : 200ms + Dice().UpTo(800ms));
  // After a failure it accepts any version.
  const bool waits = (shape_.eager || Dice().OneIn(4)) && VersionSince(last_update_) != 0;
  const uint64_t min_version = waits ? VersionSince(last_update_) + 1 : 0;
  last_update_ = Now();
  OnEveryRank([this, damaged = TakeDivergingRank(), min_version](Worker& worker) {
    if (worker.rank() == damaged) worker.engine_judge().Damage();
    Sleep(Dice().UpTo(10ms));
    worker.engine_judge().Update(min_version, faulted_);
  });
  if (Dice().OneIn(12)) OnEveryRank([](Worker& worker) { worker.engine_judge().Offload(); });
}

}  // namespace weightsync::simulation
