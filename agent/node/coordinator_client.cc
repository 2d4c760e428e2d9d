#include "agent/node/coordinator_client.h"

#include "common/backoff.h"
#include "common/thread.h"

namespace weightsync::node {

constexpr std::chrono::milliseconds kReconnectDelay(80);
constexpr std::chrono::milliseconds kLongestReconnectDelay(320);

CoordinatorClient::CoordinatorClient(transport::Transport& transport, std::string address, Options options)
    : transport_(transport), options_(std::move(options)), address_(std::move(address)) {
  absl::MutexLock lock(&mutex_);
  Rewind();
  auto thread = StartThread("the connection to a coordinator", [this] { Run(); });
  last_failure_ = closed_ = thread.status();
  if (thread.ok()) thread_ = *std::move(thread);
}

void CoordinatorClient::SetAddress(const std::string& address) {
  absl::MutexLock lock(&mutex_);
  if (std::exchange(address_, address) == address) return;
  hang_up_->Raise(Unavailable("it has moved to ", address, "."));
  if (down_since_) down_since_ = Clock::now();
}

absl::Status CoordinatorClient::Silence() const {
  return last_failure_.ok() ? Timeout("the coordinator at ", address_, " did not answer.") : last_failure_;
}

void CoordinatorClient::Rewind() {
  events_ = std::make_shared<Queue<pb::Event>>();
  pb::Event hello;
  *hello.mutable_hello() = options_.hello();
  events_->Push(std::move(hello));
  for (const auto& [member, entry] : members_) {
    if (entry.evicted.ok()) PushJoin(member, entry);
  }
}

void CoordinatorClient::PushJoin(uint64_t member, const Entry& entry, uint64_t outlived) {
  pb::Event event;
  event.set_member(member);
  event.set_outlived(outlived);
  *event.mutable_join() = entry.join;
  if (entry.admitted) event.mutable_join()->set_resumed(true);
  events_->Push(std::move(event));
}

void CoordinatorClient::Run() {
  Backoff backoff;
  do {
    mutex_.Lock();
    const std::shared_ptr<Queue<pb::Event>> events = events_;
    const std::shared_ptr<Interrupt> hang_up = hang_up_ = std::make_shared<Interrupt>();
    const std::string coordinator = address_;
    mutex_.Unlock();
    const Interrupt::Watch watch(stop_, [&](const absl::Status& cause) { hang_up->Raise(cause); });
    const absl::Status failure = transport_.Attend(
        coordinator, *events, [this](pb::Directive&& directive) { Route(std::move(directive)); }, *hang_up);
    absl::MutexLock lock(&mutex_);
    if (!down_since_) backoff.Reset();
    down_since_ = down_since_.value_or(Clock::now());
    last_failure_ = Unavailable("the coordinator cannot be reached: ", failure.message());
    for (auto& [member, entry] : members_) entry.pending->Fail(last_failure_);
    FailQuestions(last_failure_);
    Rewind();
  } while (stop_.Sleep(backoff.Fail(kReconnectDelay, kLongestReconnectDelay)));
}

void CoordinatorClient::Route(pb::Directive&& directive) {
  {
    absl::MutexLock lock(&mutex_);
    if (std::exchange(down_since_, std::nullopt)) up_since_ = Clock::now();
    last_failure_ = absl::OkStatus();
    if (directive.has_checked() || directive.has_overview()) {
      if (const auto pending = questions_[directive.sequence()].lock()) pending->directives.Push(directive);
      return;
    }
  }
  if (directive.member() == 0) return options_.on_directive(directive);
  if (directive.has_evict()) return Evict(directive.member(), FromFailure(directive.evict()));
  absl::MutexLock lock(&mutex_);
  const auto found = members_.find(directive.member());
  if (found == members_.end()) return;
  PendingCall& pending = *found->second.pending;
  if (directive.has_challenge()) {
    if (found->second.client.gone()) return found->second.Evict(Unavailable("the client left as it joined."));
    PushJoin(found->first, found->second, directive.challenge().admissions());
  } else if (directive.sequence() == 0) {
    found->second.admitted = true;
  } else if (directive.sequence() != pending.sequence) {
    return;
  } else if (directive.outcome().has_failure()) {
    pending.Fail(FromFailure(directive.outcome().failure()));
  } else {
    pb::Join& join = found->second.join;
    join.set_seen(std::max(join.seen(), directive.outcome().version()));
    pending.directives.Push(std::move(directive));
  }
}

absl::Status CoordinatorClient::Join(uint64_t member, const pb::Join& join, Time deadline, Client client) {
  absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(closed_);
  const Entry& entry = members_[member] = {join, std::move(client)};
  PushJoin(member, entry);
  if (AwaitUntil(mutex_, deadline, [&] { return entry.admitted || !entry.evicted.ok(); }))
    return entry.evicted;
  return Silence();
}

void CoordinatorClient::Leave(uint64_t member) {
  absl::MutexLock lock(&mutex_);
  members_.erase(member);
  pb::Event event;
  event.set_member(member);
  event.mutable_leave();
  events_->Push(std::move(event));
}

void CoordinatorClient::SetHolds(uint64_t member, uint64_t version) {
  absl::MutexLock lock(&mutex_);
  pb::Join& join = members_.at(member).join;
  join.set_holds(version);
  if (version != 0) join.set_offloaded(false);
}

void CoordinatorClient::Entry::Evict(const absl::Status& cause) {
  if (absl::IsAborted(cause) && evicted.ok()) client.on_superseded(cause);
  evicted.Update(cause);
  pending->Fail(cause);
}

void CoordinatorClient::Evict(uint64_t member, const absl::Status& cause) {
  absl::MutexLock lock(&mutex_);
  if (const auto found = members_.find(member); found != members_.end()) found->second.Evict(cause);
}

void CoordinatorClient::Close(const absl::Status& cause) {
  mutex_.Lock();
  closed_.Update(cause);
  FailQuestions(cause);
  for (auto& [member, entry] : members_) entry.Evict(cause);
  mutex_.Unlock();
  // Otherwise it would bring its past to the coordinator of a later sync of the same name.
  stop_.Raise(cause);
}

std::shared_ptr<PendingCall> CoordinatorClient::Call(uint64_t member, const pb::Call& call,
                                                     uint64_t plan_key) {
  absl::MutexLock lock(&mutex_);
  Entry& entry = members_.at(member);
  const uint64_t sequence = entry.pending->sequence + 1;
  entry.pending = std::make_shared<PendingCall>();
  entry.pending->sequence = sequence;
  if (!entry.evicted.ok()) {
    entry.pending->Fail(entry.evicted);
    return entry.pending;
  }
  if (call.has_layout()) *entry.join.mutable_layout() = call.layout();
  entry.join.set_offloaded(call.offloaded());
  entry.join.set_publishes(std::max(entry.join.publishes(), call.publishes()));
  pb::Event event;
  event.set_member(member);
  event.set_sequence(sequence);
  *event.mutable_call() = call;
  event.set_plan_key(plan_key);
  events_->Push(std::move(event));
  return entry.pending;
}

std::shared_ptr<PendingCall> CoordinatorClient::Ask(pb::Event event) {
  auto pending = std::make_shared<PendingCall>();
  event.set_sequence(RandomId());
  absl::MutexLock lock(&mutex_);
  std::erase_if(questions_, [](const auto& entry) { return entry.second.expired(); });
  questions_[event.sequence()] = pending;
  events_->Push(std::move(event));
  if (!closed_.ok()) pending->Fail(closed_);
  return pending;
}

void CoordinatorClient::Send(pb::Event event) {
  absl::MutexLock lock(&mutex_);
  events_->Push(std::move(event));
}

void CoordinatorClient::FailQuestions(const absl::Status& cause) {
  for (const auto& [sequence, question] : questions_) {
    if (const auto pending = question.lock()) pending->Fail(cause);
  }
}

}  // namespace weightsync::node
