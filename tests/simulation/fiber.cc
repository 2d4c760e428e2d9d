#include "tests/simulation/fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdlib>
#include <utility>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

namespace weightsync::simulation {
namespace {

constexpr size_t kStackBytes = 512 << 10;
constexpr size_t kGuardBytes = 64 << 10;

Fiber* idle_fibers = nullptr;
Fiber* starting_fiber = nullptr;

// AddressSanitizer must be told of each change of stack.
#ifdef __SANITIZE_ADDRESS__
constexpr auto kLeaveStack = __sanitizer_start_switch_fiber;
constexpr auto kEnterStack = __sanitizer_finish_switch_fiber;
#else
constexpr auto kLeaveStack = [](void**, const void*, size_t) {};
constexpr auto kEnterStack = [](void*, const void**, size_t*) {};
#endif

}  // namespace

Fiber::Context Fiber::caller_;

Fiber& Fiber::Take(std::function<void()> body) {
  Fiber* fiber = idle_fibers != nullptr ? std::exchange(idle_fibers, idle_fibers->next_idle_) : new Fiber();
  fiber->body_ = std::move(body);
  return *fiber;
}

Fiber::Fiber() {
  void* mapping =
      mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED || mprotect(mapping, kGuardBytes, PROT_NONE) != 0) std::abort();
  own_.stack = static_cast<std::byte*>(mapping) + kGuardBytes;
  own_.stack_bytes = kStackBytes;
}

bool Fiber::Resume() {
  if (std::exchange(begun_, true)) {
    Jump(caller_, own_);
  } else {
    Begin();
  }
  if (body_ != nullptr) return true;
  next_idle_ = std::exchange(idle_fibers, this);
  return false;
}

void Fiber::Begin() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = const_cast<void*>(own_.stack), .ss_size = own_.stack_bytes};
  makecontext(&context, Main, 0);
  starting_fiber = this;
  void* saved = nullptr;
  if (_setjmp(caller_.registers) == 0) {
    kLeaveStack(&saved, own_.stack, own_.stack_bytes);
    setcontext(&context);  // NOLINT(concurrency-mt-unsafe): there is one thread.
  }
  kEnterStack(saved, nullptr, nullptr);
}

void Fiber::Main() {
  Fiber& fiber = *starting_fiber;
  kEnterStack(nullptr, &caller_.stack, &caller_.stack_bytes);
  while (true) {
    fiber.body_();
    // What it has captured may wait as it is destroyed.
    std::exchange(fiber.body_, [] {});
    fiber.body_ = nullptr;
    fiber.Suspend();
  }
}

void Fiber::Jump(Context& from, Context& to) {
  void* saved = nullptr;
  if (_setjmp(from.registers) == 0) {
    kLeaveStack(&saved, to.stack, to.stack_bytes);
    _longjmp(to.registers, 1);
  }
  kEnterStack(saved, nullptr, nullptr);
}

}  // namespace weightsync::simulation
