#include "agent/server/coordinator_host.h"

#include "agent/node/stats.h"
#include "common/random_id.h"
#include "common/thread.h"

namespace weightsync::server {

// Only deadlines wait for a tick; events are acted on as they come.
constexpr std::chrono::milliseconds kTick(50);
constexpr int kTicksPerRoster = 4;
constexpr std::chrono::milliseconds kScrapePatience(200);

absl::StatusOr<std::shared_ptr<CoordinatorHost>> CoordinatorHost::Start(const Account& account,
                                                                        const Spec& spec) {
  std::shared_ptr<CoordinatorHost> host(new CoordinatorHost(account, spec));
  // Planning can take seconds, which the agent's timer must not wait for.
  ASSIGN_OR_RETURN(host->ticker_, StartThread("a coordinator", [&host = *host] { host.Tick(); }));
  return host;
}

CoordinatorHost::CoordinatorHost(const Account& account, const Spec& spec)
    : coordinator_(spec, RandomId(), std::bind_front(&CoordinatorHost::Post, this)),
      plans_(account.For(Need::kInUse), "the coordinator's plans") {}

void CoordinatorHost::Post(ConnectionId connection, pb::Directive directive) {
  absl::MutexLock lock(&mutex_);
  if (const auto found = connections_.find(connection); found != connections_.end())
    found->second->Push(std::move(directive));
}

void CoordinatorHost::Tick() {
  for (int64_t ticks = 0; stop_.Sleep(kTick); ++ticks) {
    status_mutex_.Lock();
    status_requests_.Advance(Clock::now());
    status_mutex_.Unlock();
    absl::MutexLock work(&work_mutex_);
    Current().Advance(Clock::now());
    if (ticks % kTicksPerRoster == 0) Refresh();
  }
}

void CoordinatorHost::Refresh() {
  pb::Roster roster = observer_.Observe(Current(), Clock::now(), unix_epoch_);
  plans_.Set(coordinator_.PlanBytes()).IgnoreError();
  absl::MutexLock lock(&mutex_);
  roster_.Swap(&roster);
}

coordinator::Coordinator& CoordinatorHost::Current() {
  absl::MutexLock lock(&mutex_);
  if (next_spec_) coordinator_.SetSpec(*std::move(next_spec_));
  next_spec_.reset();
  return coordinator_;
}

void CoordinatorHost::Close() {
  stop_.Raise(absl::CancelledError());
  absl::MutexLock lock(&mutex_);
  for (const auto& [connection, queue] : connections_) queue->Close();
}

coordinator::ConnectionId CoordinatorHost::Attach(const pb::NodeHello& hello,
                                                  Queue<pb::Directive>& directives) {
  mutex_.Lock();
  const ConnectionId connection = ++last_connection_;
  connections_[connection] = &directives;
  addresses_[connection] = hello.node();
  mutex_.Unlock();
  if (!stop_.status().ok()) directives.Close();
  absl::MutexLock work(&work_mutex_);
  const std::optional<ConnectionId> other = Current().Attach(connection, hello, Clock::now());
  absl::MutexLock lock(&mutex_);
  if (other && connections_.contains(*other)) connections_[*other]->Close();
  return connection;
}

void CoordinatorHost::Handle(ConnectionId connection, const pb::Event& event) {
  if (event.has_status() || event.has_state()) return HandleStatus(connection, event);
  absl::MutexLock work(&work_mutex_);
  Current().Handle(connection, event, Clock::now());
}

void CoordinatorHost::Detach(ConnectionId connection) {
  mutex_.Lock();
  connections_.erase(connection);
  addresses_.erase(connection);
  mutex_.Unlock();
  absl::MutexLock work(&work_mutex_);
  Current().Detach(connection, Clock::now());
}

int64_t CoordinatorHost::UnixMicros() const {
  return std::chrono::duration_cast<std::chrono::microseconds>(Clock::now() - unix_epoch_).count();
}

void CoordinatorHost::IfFree(absl::FunctionRef<void()> work) {
  const Time deadline = Clock::now() + kScrapePatience;
  while (!work_mutex_.TryLock()) {
    if (Clock::now() > deadline) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  work();
  work_mutex_.Unlock();
}

void CoordinatorHost::HandleStatus(ConnectionId connection, const pb::Event& event) {
  pb::Overview overview;
  if (event.status().has_trial()) {
    absl::MutexLock work(&work_mutex_);
    overview.set_misfit(std::string(coordinator::TryLayout(Current(), event.status().trial()).message()));
  }
  overview.set_unix_micros(UnixMicros());
  if (event.has_status()) IfFree([this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(work_mutex_) { Refresh(); });
  absl::MutexLock lock(&status_mutex_);
  if (event.has_state()) return status_requests_.Note(connection, event, Clock::now());
  mutex_.Lock();
  std::map<ConnectionId, std::string> addresses = addresses_;
  mutex_.Unlock();
  status_requests_.Open(connection, event.sequence(), std::move(addresses), Observe(), std::move(overview),
                        Clock::now());
}

void CoordinatorHost::Collect(const std::string& sync, Scrape& scrape) {
  IfFree([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(work_mutex_) {
    Refresh();
    scrape.Add(node::metric::kVersion, {{"sync", sync}},
               static_cast<double>(coordinator_.sync().committed()));
    for (const auto& [key, replica] : coordinator_.replicas()) {
      node::CollectReplicaVersion(
          sync,
          {replica.group(), replica.name(), std::max(replica.held(), replica.proved()),
           replica.ready() || replica.proved() != 0},
          scrape);
    }
  });
  node::CollectRoster(sync, Observe(), UnixMicros(), scrape);
}

}  // namespace weightsync::server
