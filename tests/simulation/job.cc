#include "tests/simulation/job.h"

#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

// As in rejoin.py.
constexpr Duration kRejoinEvery = 500ms;

ClientDouble& Loaded(ClientDouble& client, const Weights& load) {
  client.weights() = load;
  return client;
}

}  // namespace

Worker::Worker(Cluster& cluster, int node, const std::string& name, const std::string& replica,
               Sharding sharding, const Weights& load, Signal& finished)
    : process_(Scheduler::current()->AddProcess(name)),
      client_(cluster, process_, node, replica, sharding),
      judge_(cluster.chronicle(), Loaded(client_, load)),
      finished_(finished) {
  Note("starts ", name, " on ", Cluster::AddressOf(node));
  Scheduler::current()->Spawn(process_, [this] { Run(); });
}

void Worker::Run() {
  client_.Rejoin();
  while (!ended()) {
    if (!ordered_.Await([this] { return order_ != nullptr || ended(); }, Now() + kRejoinEvery))
      client_.Rejoin();
    if (!busy()) continue;
    order_(*this);
    order_ = nullptr;
    finished_.Notify();
  }
  finished_.Notify();
}

void Worker::Give(Order order) {
  if (ended()) return;
  order_ = std::move(order);
  ordered_.Notify();
}

void Worker::Kill() {
  if (!ended()) Note("kills ", process_.name);
  client_.Kill();
  ordered_.Notify();
  finished_.Notify();
}

Job::Job(Cluster& cluster, Shape shape, std::string name)
    : cluster_(cluster), shape_(std::move(shape)), name_(std::move(name)), workers_(shape_.nodes.size()) {
  Staff();
  Scheduler::current()->Spawn(Scheduler::current()->AddProcess(name_), [this] {
    while (!ended_) trainer() ? Train() : Generate();
  });
}

bool Job::busy() const { return std::ranges::any_of(workers_, &Worker::busy); }

uint64_t Job::VersionSince(Time since) const {
  uint64_t least = UINT64_MAX;
  for (const Worker* worker : workers_) {
    const bool counts = !worker->ended() && worker->judge().version_asked() >= since;
    least = std::min(least, counts ? worker->judge().version() : 0);
  }
  return least;
}

void Job::Kill() {
  ended_ = true;
  for (Worker* worker : workers_) worker->Kill();
}

void Job::Staff() {
  const int world_size = static_cast<int>(workers_.size());
  for (int rank = 0; rank < world_size && !retired_ && !ended_; ++rank) {
    if (workers_[rank] != nullptr && !workers_[rank]->ended()) continue;
    Weights load = cluster_.chronicle().training.At(step_);
    if (!trainer() && Dice().OneIn(2)) load.Scramble(Dice());
    workers_[rank] =
        &hired_.emplace_back(cluster_, shape_.nodes[rank], absl::StrCat(name_, "/", rank), shape_.replica,
                             Sharding{shape_.cut, world_size, rank}, load, changed_);
  }
}

void Job::OnEveryRank(const Worker::Order& order) {
  Staff();
  for (Worker* worker : workers_) worker->Give(order);
  changed_.Await([this] { return !busy(); });
}

void Job::Rest(Duration duration) {
  changed_.Await([this] { return ended_; }, Now() + duration);
}

void Job::Train() {
  Training& training = cluster_.chronicle().training;
  // The weights move on at once, so only what the nodes have kept can serve the last version.
  OnEveryRank([&training, step = ++step_](Worker& worker) { worker.client().Train(training.At(step)); });
  Rest(100ms + Dice().UpTo(700ms));
  for (; held_ && !ended_; Staff()) Rest(kRejoinEvery);

  const int ahead = std::exchange(disturbed_, false) ? Dice().Below(std::ssize(workers_)) : -1;
  OnEveryRank([&training, ahead, step = step_](Worker& worker) {
    const int64_t own = step + (worker.client().sharding().rank == ahead ? 1 : 0);
    worker.client().Train(training.At(own));
    Sleep(Dice().UpTo(10ms));
    worker.judge().Publish(own);
  });
  if (Dice().OneIn(8)) OnEveryRank([](Worker& worker) { worker.judge().Wait(); });
  if (Dice().OneIn(6)) OnEveryRank([](Worker& worker) { worker.judge().Serve(400ms); });
}

void Job::Generate() {
  Rest(Dice().OneIn(10) ? Dice().UpTo(2s) : shape_.eager ? 50ms : 200ms + Dice().UpTo(800ms));
  const int damaged = std::exchange(disturbed_, false) ? Dice().Below(std::ssize(workers_)) : -1;
  // After a failure it is content with any version.
  const bool waits = (shape_.eager || Dice().OneIn(4)) && VersionSince(last_update_) != 0;
  const uint64_t least = waits ? VersionSince(last_update_) + 1 : 0;
  last_update_ = Now();
  OnEveryRank([this, damaged, least](Worker& worker) {
    if (worker.client().sharding().rank == damaged) worker.judge().Damage();
    Sleep(Dice().UpTo(10ms));
    worker.judge().Update(least, spared_);
  });
  if (Dice().OneIn(12)) OnEveryRank([](Worker& worker) { worker.judge().Offload(); });
}

}  // namespace weightsync::simulation
