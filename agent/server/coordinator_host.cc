#include "agent/server/coordinator_host.h"

#include "agent/sync/stats.h"
#include "common/random_id.h"

namespace weightsync {
namespace {

// Only deadlines wait for a tick; events are acted on as they come.
constexpr std::chrono::milliseconds kTick(50);

}  // namespace

CoordinatorHost::CoordinatorHost(const Spec& spec)
    : coordinator_(spec, RandomId(),
                   [this](LinkId link, const pb::Directive& directive) {
                     mutex_.AssertHeld();
                     if (const auto found = links_.find(link); found != links_.end())
                       found->second->Push(directive);
                   }),
      ticker_([this] {
        while (stop_.Sleep(kTick)) {
          absl::MutexLock lock(&mutex_);
          coordinator_.Advance(Clock::now());
        }
      }) {}

void CoordinatorHost::SetSpec(const Spec& spec) {
  absl::MutexLock lock(&mutex_);
  coordinator_.SetSpec(spec);
}

void CoordinatorHost::Close() {
  stop_.Raise(absl::CancelledError());
  absl::MutexLock lock(&mutex_);
  for (const auto& [link, queue] : links_) queue->Close();
}

LinkId CoordinatorHost::Attach(const pb::NodeHello& hello, Queue<pb::Directive>& directives) {
  absl::MutexLock lock(&mutex_);
  if (!stop_.status().ok()) directives.Close();
  links_[++last_link_] = &directives;
  coordinator_.Attach(last_link_, hello, Clock::now());
  return last_link_;
}

void CoordinatorHost::Handle(LinkId link, const pb::Event& event) {
  absl::MutexLock lock(&mutex_);
  coordinator_.Handle(link, event, Clock::now());
}

void CoordinatorHost::Detach(LinkId link) {
  absl::MutexLock lock(&mutex_);
  links_.erase(link);
  coordinator_.Detach(link, Clock::now());
}

pb::Roster CoordinatorHost::Observe() {
  absl::MutexLock lock(&mutex_);
  return coordinator_.Observe(Clock::now(), unix_epoch_);
}

void CoordinatorHost::Collect(const std::string& sync, Scrape& scrape) {
  absl::MutexLock lock(&mutex_);
  scrape.Add(metric::kVersion, {{"sync", sync}}, static_cast<double>(coordinator_.committed()));
  for (const auto& [key, replica] : coordinator_.replicas()) {
    CollectStanding(sync, {replica.group(), replica.name(), replica.held(), replica.ready()}, scrape);
  }
}

}  // namespace weightsync
