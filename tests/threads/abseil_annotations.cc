// The system's Abseil was compiled without ThreadSanitizer, which therefore sees none of its locking. This
// library is loaded ahead of it, and wraps each method in the annotations that Abseil would have made.
// gRPC's own locks pass through here too. A way to lock that is missing shows as a bad unlock.

#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace {

// Abseil's methods call one another, and only the outermost is annotated.
[[gnu::tls_model("initial-exec")]] thread_local bool inside = false;

// The mutexes that this thread holds as a reader, among nulls. A wait must let go of the same kind of lock.
[[gnu::tls_model("initial-exec")]] thread_local std::array<const absl::Mutex*, 8> reading = {};

void ReplaceReading(const absl::Mutex* old, const absl::Mutex* now) {
  const auto found = std::ranges::find(reading, old);
  if (found == reading.end()) std::abort();
  *found = now;
}

// Abseil's definition of the method that calls this, as a function that takes `this` first.
template <typename Result, typename... Arguments>
[[gnu::noinline]] auto Original() -> Result (*)(Arguments...) {
  Dl_info caller;
  void* next =
      dladdr(__builtin_return_address(0), &caller) != 0 ? dlsym(RTLD_NEXT, caller.dli_sname) : nullptr;
  if (next == nullptr) std::abort();
  return reinterpret_cast<Result (*)(Arguments...)>(next);
}

class Outermost {
 public:
  Outermost() { inside = true; }
  ~Outermost() { inside = false; }
};

void Acquire(absl::Mutex* mutex, unsigned flags, void (*lock)(absl::Mutex*)) {
  if (inside) return lock(mutex);
  const Outermost outermost;
  __tsan_mutex_pre_lock(mutex, flags);
  lock(mutex);
  __tsan_mutex_post_lock(mutex, flags, 0);
}

// TSan ignores accesses between the two, which covers the waiters' conditions that `unlock` evaluates.
void Release(absl::Mutex* mutex, unsigned flags, void (*unlock)(absl::Mutex*)) {
  if (inside) return unlock(mutex);
  const Outermost outermost;
  __tsan_mutex_pre_unlock(mutex, flags);
  unlock(mutex);
  __tsan_mutex_post_unlock(mutex, flags);
}

// `wait` lets go of the mutex, and takes it again.
template <typename Wait>
bool Reacquire(absl::Mutex* mutex, const Wait& wait) {
  if (inside) return wait();
  const Outermost outermost;
  const unsigned flags = std::ranges::count(reading, mutex) > 0 ? __tsan_mutex_read_lock : 0;
  __tsan_mutex_pre_unlock(mutex, flags);
  __tsan_mutex_post_unlock(mutex, flags);
  __tsan_mutex_pre_lock(mutex, flags);
  const bool result = wait();
  __tsan_mutex_post_lock(mutex, flags, 0);
  return result;
}

}  // namespace

namespace absl {
ABSL_NAMESPACE_BEGIN

Mutex::~Mutex() {
  static const auto original = Original<void, Mutex*>();
  original(this);
  __tsan_mutex_destroy(this, __tsan_mutex_not_static);
}

void Mutex::Lock() {
  static const auto original = Original<void, Mutex*>();
  Acquire(this, 0, original);
}

void Mutex::Unlock() {
  static const auto original = Original<void, Mutex*>();
  Release(this, 0, original);
}

void Mutex::ReaderLock() {
  static const auto original = Original<void, Mutex*>();
  Acquire(this, __tsan_mutex_read_lock, original);
  ReplaceReading(nullptr, this);
}

void Mutex::ReaderUnlock() {
  static const auto original = Original<void, Mutex*>();
  ReplaceReading(this, nullptr);
  Release(this, __tsan_mutex_read_lock, original);
}

bool Mutex::TryLock() {
  static const auto original = Original<bool, Mutex*>();
  __tsan_mutex_pre_lock(this, __tsan_mutex_try_lock);
  const bool locked = original(this);
  __tsan_mutex_post_lock(this, __tsan_mutex_try_lock | (locked ? 0 : __tsan_mutex_try_lock_failed), 0);
  return locked;
}

// Both evaluate the condition first where TSan can see what it reads.
void Mutex::Await(const Condition& cond) {
  static const auto original = Original<void, Mutex*, const Condition&>();
  if (cond.Eval()) return;
  Reacquire(this, [&] {
    original(this, cond);
    return true;
  });
}

bool Mutex::AwaitWithTimeout(const Condition& cond, Duration timeout) {
  static const auto original = Original<bool, Mutex*, const Condition&, Duration>();
  return cond.Eval() || Reacquire(this, [&] { return original(this, cond, timeout); });
}

void CondVar::Wait(Mutex* mu) {
  static const auto original = Original<void, CondVar*, Mutex*>();
  Reacquire(mu, [&] {
    original(this, mu);
    return true;
  });
}

bool CondVar::WaitWithTimeout(Mutex* mu, Duration timeout) {
  static const auto original = Original<bool, CondVar*, Mutex*, Duration>();
  return Reacquire(mu, [&] { return original(this, mu, timeout); });
}

bool CondVar::WaitWithDeadline(Mutex* mu, Time deadline) {
  static const auto original = Original<bool, CondVar*, Mutex*, Time>();
  return Reacquire(mu, [&] { return original(this, mu, deadline); });
}

// The copies of a status share its message, and the last frees it. A lock that TSan saw would order unrelated
// threads, and so hide races.
void Status::UnrefNonInlined(uintptr_t rep) {
  static const auto original = Original<void, uintptr_t>();
  static std::atomic_flag busy;
  while (busy.test_and_set()) sched_yield();
  __tsan_release(RepToPointer(rep));
  __tsan_acquire(RepToPointer(rep));
  original(rep);
  busy.clear();
}

ABSL_NAMESPACE_END
}  // namespace absl
