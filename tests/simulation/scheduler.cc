#include "tests/simulation/scheduler.h"

#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

constexpr int kLocksPerPreemption = 64;
// Far more than any schedule that ends needs.
constexpr int64_t kMostSwitches = 2'000'000;

}  // namespace

Scheduler::Scheduler(uint64_t seed) : random_(seed) { current_ = this; }

Scheduler::~Scheduler() { current_ = nullptr; }

Thread& Scheduler::Spawn(Process& process, std::function<void()> body) {
  Thread& thread = threads_.emplace_back(Thread{&process, &Fiber::Take(std::move(body))});
  ready_.push_back(&thread);
  return thread;
}

void Scheduler::Run() {
  for (int64_t switches = 0; !ready_.empty() || AdvanceToNextAlarm(); ++switches) {
    Require(switches < kMostSwitches, "the threads never end.");
    std::swap(random_.Pick(ready_), ready_.back());
    Thread& thread = *ready_.back();
    ready_.pop_back();
    if (now_ < thread.process->frozen_until) {
      SetAlarm(thread, thread.process->frozen_until);
      continue;
    }
    running_ = &thread;
    if (!thread.fiber->Resume()) {
      thread.fiber = nullptr;
      if (thread.joiner != nullptr) Wake(*thread.joiner);
    }
    running_ = nullptr;
  }
  for (const Thread& thread : threads_)
    Require(thread.fiber == nullptr, "a thread of ", thread.process->name, " waits for ever.");
}

void Scheduler::SetAlarm(Thread& thread, Time time) {
  thread.parked = true;
  ++thread.parkings;
  if (time != Time::max()) alarms_.emplace(time, ++alarms_set_, thread.parkings, &thread);
}

bool Scheduler::AdvanceToNextAlarm() {
  // Those that are due together race.
  while (!alarms_.empty() && (ready_.empty() || std::get<Time>(alarms_.top()) <= now_)) {
    const auto [time, number, parking, thread] = alarms_.top();
    alarms_.pop();
    if (!thread->parked || thread->parkings != parking) continue;
    now_ = std::max(now_, time);
    Wake(*thread);
  }
  return !ready_.empty();
}

void Scheduler::Park(Time deadline) {
  SetAlarm(*running_, deadline);
  running_->fiber->Suspend();
}

void Scheduler::Wake(Thread& thread) {
  if (std::exchange(thread.parked, false)) ready_.push_back(&thread);
}

void Scheduler::Join(Thread& thread) {
  Require(&thread != running_, "a thread joins itself.");
  thread.joiner = running_;
  while (thread.fiber != nullptr) Park(Time::max());
}

void Scheduler::MaybePreempt() {
  if (running_->preemptible && running_->locks == 0 && random_.OneIn(kLocksPerPreemption))
    Park(now_ + random_.UpTo(3ms));
}

void SleepUntil(Time time) {
  while (Now() < time) Scheduler::current()->Park(time);
}

void Signal::Wait(Time deadline) {
  Thread* const thread = Scheduler::current()->running();
  waiters_.push_back(thread);
  Scheduler::current()->Park(deadline);
  std::erase(waiters_, thread);
}

void Signal::Notify() {
  for (Thread* thread : waiters_) Scheduler::current()->Wake(*thread);
}

}  // namespace weightsync::simulation
