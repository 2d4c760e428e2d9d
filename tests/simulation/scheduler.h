#pragma once

#include <deque>
#include <functional>
#include <queue>
#include <string>
#include <tuple>
#include <vector>

#include "common/clock.h"
#include "tests/simulation/fiber.h"
#include "tests/simulation/random.h"

namespace weightsync::simulation {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

// What a signal acts on.
struct Process {
  std::string name;
  Time frozen_until;  // None of its threads runs before then.
  // Its threads still run, so that they can end, but nothing that they do is seen outside.
  bool killed = false;
};

struct Thread {
  Process* process;
  Fiber* fiber;  // Null once it has ended.
  int locks = 0;
  // Whether it may lose the CPU as it takes a lock, and not only when it waits.
  bool preemptible = true;
  bool parked = false;
  uint64_t parkings = 0;
  Thread* joiner = nullptr;
};

// Runs all the threads of all the processes, one at a time and in an order that the seed picks. Work takes no
// time: the clock moves only when every thread waits. One exists at a time.
class Scheduler {
 public:
  static constexpr Time kStart = Time(1000s);

  explicit Scheduler(uint64_t seed);
  ~Scheduler();
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  // Null outside a schedule.
  static Scheduler* current() { return current_; }
  Time now() const { return now_; }
  Random& random() { return random_; }
  // Null outside its threads.
  Thread* running() const { return running_; }

  Process& AddProcess(std::string name) { return processes_.emplace_back(Process{std::move(name)}); }
  Thread& Spawn(Process& process, std::function<void()> body);
  // Until every thread has ended.
  void Run();

  // Stops the running thread until it is woken, or the deadline.
  void Park(Time deadline);
  void Wake(Thread& thread);
  void Join(Thread& thread);
  // The running thread is about to take a lock.
  void MaybePreempt();

 private:
  // When, a number that breaks ties, and which parking of which thread.
  using Alarm = std::tuple<Time, uint64_t, uint64_t, Thread*>;

  void SetAlarm(Thread& thread, Time time);
  // False if there is none left.
  bool AdvanceToNextAlarm();

  static inline Scheduler* current_ = nullptr;
  Random random_;
  Time now_ = kStart;
  std::deque<Process> processes_;
  std::deque<Thread> threads_;
  std::vector<Thread*> ready_;
  std::priority_queue<Alarm, std::vector<Alarm>, std::greater<>> alarms_;
  uint64_t alarms_set_ = 0;
  Thread* running_ = nullptr;
};

inline Time Now() { return Scheduler::current()->now(); }
inline Random& Dice() { return Scheduler::current()->random(); }
void SleepUntil(Time time);
inline void Sleep(Duration duration) { SleepUntil(Now() + duration); }

// A condition variable for the simulation's own code, which needs no lock.
class Signal {
 public:
  // It may return early.
  void Wait(Time deadline);
  // Whether `ready` held by the deadline.
  template <typename Predicate>
  bool Await(const Predicate& ready, Time deadline = Time::max()) {
    while (!ready()) {
      if (Now() >= deadline) return false;
      Wait(deadline);
    }
    return true;
  }
  void Notify();

 private:
  std::vector<Thread*> waiters_;
};

}  // namespace weightsync::simulation
