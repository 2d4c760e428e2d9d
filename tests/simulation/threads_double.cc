// Linked in place of the libraries' locks, threads, clock and entropy. The product's code runs as it was
// compiled for the agent, and the scheduler decides all that the operating system would.

#include <pthread.h>

#include <condition_variable>
#include <map>
#include <random>
#include <thread>

#include "tests/simulation/scheduler.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

// Null for the program's own thread, which never has to wait.
Thread* Running() { return Scheduler::current() != nullptr ? Scheduler::current()->running() : nullptr; }

class MutexDouble {
 public:
  // `word` is all the state of an absl::Mutex.
  static MutexDouble& In(std::atomic<intptr_t>& word) {
    if (Peek(word) == nullptr) word = reinterpret_cast<intptr_t>(new MutexDouble());
    return *Peek(word);
  }
  static MutexDouble* Peek(const std::atomic<intptr_t>& word) {
    return reinterpret_cast<MutexDouble*>(word.load());  // NOLINT(performance-no-int-to-ptr)
  }

  bool TryAcquire(bool exclusive) {
    if (exclusive ? holders_ != 0 : holders_ == kWriter) return false;
    holders_ = exclusive ? kWriter : holders_ + 1;
    if (Thread* thread = Running()) ++thread->locks;
    return true;
  }

  void Acquire(bool exclusive) {
    if (Running() != nullptr) Scheduler::current()->MaybePreempt();
    while (!TryAcquire(exclusive)) Wait(nullptr, Time::max());
  }

  void Release() {
    holders_ = holders_ == kWriter ? 0 : holders_ - 1;
    for (const auto& [thread, condition] : waiters_) {
      if (holders_ == 0 && (condition == nullptr || condition->Eval())) Scheduler::current()->Wake(*thread);
    }
    if (Thread* thread = Running()) --thread->locks;
  }

  bool Await(const absl::Condition& condition, Time deadline) {
    const bool exclusive = holders_ == kWriter;
    while (!condition.Eval()) {
      if (Now() >= deadline) return false;
      Release();
      Wait(&condition, deadline);
      Acquire(exclusive);
    }
    return true;
  }

 private:
  static constexpr int kWriter = -1;

  void Wait(const absl::Condition* condition, Time deadline) {
    const auto waiter = waiters_.emplace_back(Running(), condition);
    Scheduler::current()->Park(deadline);
    std::erase(waiters_, waiter);
  }

  int holders_ = 0;
  std::vector<std::pair<Thread*, const absl::Condition*>> waiters_;
};

std::map<const std::condition_variable*, Signal>& ConditionVariables() {
  static auto* const signals = new std::map<const std::condition_variable*, Signal>();
  return *signals;
}

}  // namespace
}  // namespace weightsync::simulation

namespace sim = weightsync::simulation;

absl::Mutex::~Mutex() { delete sim::MutexDouble::Peek(mu_); }
void absl::Mutex::Lock() { sim::MutexDouble::In(mu_).Acquire(/*exclusive=*/true); }
bool absl::Mutex::TryLock() { return sim::MutexDouble::In(mu_).TryAcquire(/*exclusive=*/true); }
void absl::Mutex::Unlock() { sim::MutexDouble::In(mu_).Release(); }
void absl::Mutex::ReaderLock() { sim::MutexDouble::In(mu_).Acquire(/*exclusive=*/false); }
void absl::Mutex::ReaderUnlock() { sim::MutexDouble::In(mu_).Release(); }
void absl::Mutex::Await(const Condition& cond) {
  sim::MutexDouble::In(mu_).Await(cond, weightsync::Time::max());
}
bool absl::Mutex::AwaitWithTimeout(const Condition& cond, Duration timeout) {
  return sim::MutexDouble::In(mu_).Await(
      cond, timeout > Hours(24) ? weightsync::Time::max() : sim::Now() + ToChronoNanoseconds(timeout));
}

// These define what the standard library's headers declare, under their names.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)

std::chrono::steady_clock::time_point std::chrono::steady_clock::now() noexcept {
  return sim::Scheduler::current() != nullptr ? sim::Now() : time_point();
}

void std::random_device::_M_init(const std::string&) {}
void std::random_device::_M_fini() {}
std::random_device::result_type std::random_device::_M_getval() {
  return sim::Scheduler::current() != nullptr ? static_cast<result_type>(sim::Dice().Next()) : 0;
}

void std::thread::_M_start_thread(_State_ptr state, void (*)()) {
  sim::Thread& thread = sim::Scheduler::current()->Spawn(
      *sim::Running()->process, [owned = std::shared_ptr<_State>(std::move(state))] { owned->_M_run(); });
  _M_id = id(reinterpret_cast<native_handle_type>(&thread));
}
void std::thread::join() {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  sim::Scheduler::current()->Join(*reinterpret_cast<sim::Thread*>(native_handle()));
  detach();
}
void std::thread::detach() { _M_id = id(); }

void std::condition_variable::wait(unique_lock<mutex>& lock) {
  lock.unlock();
  sim::ConditionVariables()[this].Wait(weightsync::Time::max());
  lock.lock();
}
void std::condition_variable::notify_one() noexcept { notify_all(); }
void std::condition_variable::notify_all() noexcept { sim::ConditionVariables()[this].Notify(); }
std::condition_variable::~condition_variable() noexcept { sim::ConditionVariables().erase(this); }

// Only the pool names its threads. Its tasks have thread-local scratch, which all fibers share, so they must
// run to their end.
extern "C" int __wrap_pthread_setname_np(pthread_t, const char*) {
  sim::Running()->preemptible = false;
  return 0;
}

// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
