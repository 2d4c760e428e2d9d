#pragma once

#include <csetjmp>
#include <cstddef>
#include <functional>

namespace weightsync::simulation {

// A stack on which a function can stop half-way and go on later. Fibers are reused, and never freed.
class Fiber {
 public:
  // It has not begun `body` yet.
  static Fiber& Take(std::function<void()> body);

  // Runs it until it suspends. False once its body has returned, after which it is no longer the caller's.
  bool Resume();
  // From inside its body.
  void Suspend() { Jump(own_, caller_); }

 private:
  struct Context {
    std::jmp_buf registers;
    const void* stack = nullptr;
    size_t stack_bytes = 0;
  };

  Fiber();
  // swapcontext makes a system call at each switch, so a context is used only to get on the stack once.
  void Begin();
  [[noreturn]] static void Main();
  static void Jump(Context& from, Context& to);

  static Context caller_;
  Context own_;
  std::function<void()> body_;
  bool begun_ = false;
  Fiber* next_idle_ = nullptr;
};

}  // namespace weightsync::simulation
