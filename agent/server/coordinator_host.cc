#include "agent/server/coordinator_host.h"

#include "agent/sync/stats.h"
#include "common/random_id.h"

namespace weightsync {
namespace {

// Only deadlines wait for a tick; events are acted on as they come.
constexpr std::chrono::milliseconds kTick(50);
constexpr int kTicksPerRoster = 4;
constexpr std::chrono::milliseconds kScrapePatience(200);

}  // namespace

CoordinatorHost::CoordinatorHost(const Spec& spec)
    : coordinator_(spec, RandomId(), std::bind_front(&CoordinatorHost::Post, this)),
      ticker_([this] { Tick(); }) {}

void CoordinatorHost::Post(LinkId link, pb::Directive directive) {
  absl::MutexLock lock(&mutex_);
  if (const auto found = links_.find(link); found != links_.end()) found->second->Push(std::move(directive));
}

void CoordinatorHost::Tick() {
  for (int64_t ticks = 0; stop_.Sleep(kTick); ++ticks) {
    polls_mutex_.Lock();
    polls_.Advance(Clock::now());
    polls_mutex_.Unlock();
    absl::MutexLock work(&work_mutex_);
    Current().Advance(Clock::now());
    if (ticks % kTicksPerRoster == 0) Refresh();
  }
}

void CoordinatorHost::Refresh() {
  pb::Roster roster = Current().Observe(Clock::now(), unix_epoch_);
  absl::MutexLock lock(&mutex_);
  roster_.Swap(&roster);
}

Coordinator& CoordinatorHost::Current() {
  absl::MutexLock lock(&mutex_);
  if (next_spec_) coordinator_.SetSpec(*std::move(next_spec_));
  next_spec_.reset();
  return coordinator_;
}

void CoordinatorHost::SetSpec(const Spec& spec) {
  absl::MutexLock lock(&mutex_);
  next_spec_ = spec;
}

void CoordinatorHost::Close() {
  stop_.Raise(absl::CancelledError());
  absl::MutexLock lock(&mutex_);
  for (const auto& [link, queue] : links_) queue->Close();
}

LinkId CoordinatorHost::Attach(const pb::NodeHello& hello, Queue<pb::Directive>& directives) {
  mutex_.Lock();
  const LinkId link = ++last_link_;
  links_[link] = &directives;
  addresses_[link] = hello.node();
  mutex_.Unlock();
  if (!stop_.status().ok()) directives.Close();
  absl::MutexLock work(&work_mutex_);
  const std::optional<LinkId> other = Current().Attach(link, hello, Clock::now());
  absl::MutexLock lock(&mutex_);
  if (other && links_.contains(*other)) links_[*other]->Close();
  return link;
}

void CoordinatorHost::Handle(LinkId link, const pb::Event& event) {
  if (event.has_status() || event.has_state()) return Poll(link, event);
  absl::MutexLock work(&work_mutex_);
  Current().Handle(link, event, Clock::now());
}

void CoordinatorHost::Detach(LinkId link) {
  mutex_.Lock();
  links_.erase(link);
  addresses_.erase(link);
  mutex_.Unlock();
  absl::MutexLock work(&work_mutex_);
  Current().Detach(link, Clock::now());
}

pb::Roster CoordinatorHost::Observe() {
  absl::MutexLock lock(&mutex_);
  return roster_;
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

void CoordinatorHost::Poll(LinkId link, const pb::Event& event) {
  pb::Overview overview;
  if (event.status().has_trial()) {
    absl::MutexLock work(&work_mutex_);
    overview.set_misfit(std::string(Current().Try(event.status().trial()).message()));
  }
  overview.set_unix_micros(UnixMicros());
  if (event.has_status()) IfFree([this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(work_mutex_) { Refresh(); });
  absl::MutexLock lock(&polls_mutex_);
  if (event.has_state()) return polls_.Note(link, event, Clock::now());
  mutex_.Lock();
  std::map<LinkId, std::string> addresses = addresses_;
  mutex_.Unlock();
  polls_.Open(link, event.sequence(), std::move(addresses), Observe(), std::move(overview), Clock::now());
}

void CoordinatorHost::Collect(const std::string& sync, Scrape& scrape) {
  IfFree([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(work_mutex_) {
    Refresh();
    scrape.Add(metric::kVersion, {{"sync", sync}}, static_cast<double>(coordinator_.committed()));
    for (const auto& [key, replica] : coordinator_.replicas()) {
      CollectStanding(sync,
                      {replica.group(), replica.name(), std::max(replica.held(), replica.kept()),
                       replica.ready() || replica.kept() != 0},
                      scrape);
    }
  });
  CollectRoster(sync, Observe(), UnixMicros(), scrape);
}

}  // namespace weightsync
