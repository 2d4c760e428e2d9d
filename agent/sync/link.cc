#include "agent/sync/link.h"

#include "common/status.h"

namespace weightsync {
namespace {

constexpr std::chrono::milliseconds kReconnectDelay(100);

}  // namespace

Link::Link(Transport& transport, Options options) : transport_(transport), options_(std::move(options)) {
  absl::MutexLock lock(&mutex_);
  Rewind();
  thread_ = std::jthread([this] { Run(); });
}

Link::~Link() { stop_.Raise(absl::CancelledError()); }

void Link::Rewind() {
  events_ = std::make_shared<Queue<pb::Event>>();
  pb::Event hello;
  *hello.mutable_hello() = options_.hello();
  events_->Push(std::move(hello));
  for (const auto& [member, entry] : members_) {
    if (entry.evicted.ok()) PushJoin(member, entry);
  }
}

void Link::PushJoin(uint64_t member, const Entry& entry) {
  pb::Event event;
  event.set_member(member);
  *event.mutable_join() = entry.join;
  if (entry.admitted) event.mutable_join()->set_resumed(true);
  events_->Push(std::move(event));
}

void Link::Run() {
  do {
    mutex_.Lock();
    const std::shared_ptr<Queue<pb::Event>> events = events_;
    mutex_.Unlock();
    const absl::Status failure = transport_.Attend(
        options_.coordinator, *events, [this](pb::Directive&& directive) { Route(std::move(directive)); },
        stop_);
    absl::MutexLock lock(&mutex_);
    last_failure_ = Unavailable("the coordinator cannot be reached: ", failure.message());
    for (auto& [member, entry] : members_) entry.exchange->Fail(last_failure_);
    Rewind();
  } while (stop_.Sleep(kReconnectDelay));
}

void Link::Route(pb::Directive&& directive) {
  if (directive.member() == 0) return options_.on_directive(directive);
  if (directive.has_evict()) return Evict(directive.member(), FromFailure(directive.evict()));
  absl::MutexLock lock(&mutex_);
  const auto found = members_.find(directive.member());
  if (found == members_.end()) return;
  Exchange& exchange = *found->second.exchange;
  if (directive.sequence() == 0) {
    found->second.admitted = true;
  } else if (directive.sequence() != exchange.sequence) {
    return;
  } else if (directive.outcome().has_failure()) {
    exchange.Fail(FromFailure(directive.outcome().failure()));
  } else {
    pb::Join& join = found->second.join;
    join.set_seen(std::max(join.seen(), directive.outcome().version()));
    exchange.directives.Push(std::move(directive));
  }
}

absl::Status Link::Join(uint64_t member, const pb::Join& join, Time deadline, Interrupt::Wake on_superseded) {
  absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(closed_);
  const Entry& entry = members_[member] = {join, std::move(on_superseded)};
  PushJoin(member, entry);
  if (AwaitUntil(mutex_, deadline, [&] { return entry.admitted || !entry.evicted.ok(); }))
    return entry.evicted;
  return last_failure_.ok() ? Timeout("the coordinator at ", options_.coordinator, " did not answer.")
                            : last_failure_;
}

void Link::Leave(uint64_t member) {
  absl::MutexLock lock(&mutex_);
  members_.erase(member);
  pb::Event event;
  event.set_member(member);
  event.mutable_leave();
  events_->Push(std::move(event));
}

void Link::Evict(std::optional<uint64_t> member, const absl::Status& cause) {
  absl::MutexLock lock(&mutex_);
  if (!member) closed_.Update(cause);
  const auto [begin, end] =
      member ? members_.equal_range(*member) : std::pair(members_.begin(), members_.end());
  for (auto it = begin; it != end; ++it) {
    if (absl::IsAborted(cause) && it->second.evicted.ok()) it->second.on_superseded(cause);
    it->second.evicted.Update(cause);
    it->second.exchange->Fail(cause);
  }
}

std::shared_ptr<Exchange> Link::Call(uint64_t member, const pb::Call& call, uint64_t plan_key) {
  absl::MutexLock lock(&mutex_);
  Entry& entry = members_.at(member);
  const uint64_t sequence = entry.exchange->sequence + 1;
  entry.exchange = std::make_shared<Exchange>();
  entry.exchange->sequence = sequence;
  if (!entry.evicted.ok()) {
    entry.exchange->Fail(entry.evicted);
    return entry.exchange;
  }
  if (call.has_layout()) *entry.join.mutable_layout() = call.layout();
  entry.join.set_publishes(std::max(entry.join.publishes(), call.publishes()));
  pb::Event event;
  event.set_member(member);
  event.set_sequence(sequence);
  *event.mutable_call() = call;
  event.set_plan_key(plan_key);
  events_->Push(std::move(event));
  return entry.exchange;
}

void Link::Send(uint64_t member, const Exchange& exchange, pb::Event event) {
  event.set_member(member);
  event.set_sequence(exchange.sequence);
  absl::MutexLock lock(&mutex_);
  events_->Push(std::move(event));
}

}  // namespace weightsync
