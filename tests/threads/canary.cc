// Shows that ThreadSanitizer, with the annotations and suppressions here, tells right locking from wrong.
// It must be silent on `canary sound`, and report each of the other cases.

#include <atomic>
#include <map>
#include <thread>

#include "agent.grpc.pb.h"
#include "common/rpc.h"

namespace weightsync {
namespace {

using Action = std::function<void()>;

// `second` runs after `first` in time, and nothing that TSan counts orders them.
void InTurn(const Action& first, const Action& second) {
  std::atomic<bool> done = false;
  const std::jthread other([&] {
    while (!done.load(std::memory_order_relaxed)) std::this_thread::yield();
    second();
  });
  first();
  done.store(true, std::memory_order_relaxed);
}

// Runs `action` with gRPC's frames on the stack, where a suppression that is too wide would hide it.
void InHandler(const Action& action) {
  struct Service final : pb::Agent::Service {
    explicit Service(const Action& action) : action(action) {}
    grpc::Status Observe(grpc::ServerContext*, const pb::ObserveRequest*, pb::Observation*) override {
      action();
      return grpc::Status::OK;
    }
    const Action& action;
  } service(action);
  const auto server = grpc::ServerBuilder().RegisterService(&service).BuildAndStart();
  grpc::ClientContext context;
  pb::Observation answer;
  if (!pb::Agent::NewStub(server->InProcessChannel({}))->Observe(&context, {}, &answer).ok()) std::abort();
}

int Run(const std::string& name) {
  // Abseil would abort on the wrong order before TSan had set the exit status.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  absl::Mutex mutex;
  absl::Mutex another;
  int count = 0;
  const auto under = [&](absl::Mutex& held) {
    return [&] {
      const absl::MutexLock lock(&held);
      ++count;
    };
  };
  const auto under_reader_lock = [&] {
    const absl::ReaderMutexLock lock(&mutex);
    ++count;
  };
  const auto await = [&](int least) {
    return [&, least] {
      const absl::MutexLock lock(&mutex);
      Await(mutex, [&] { return count >= least; });
    };
  };
  const auto nested = [&](absl::Mutex& outer, absl::Mutex& inner) {
    return [&] {
      const absl::MutexLock lock(&outer);
      under(inner)();
    };
  };
  const std::map<std::string, Action> cases = {
      {"sound",
       [&] {
         const std::jthread waiter(await(2));
         const std::jthread reader([&] {
           const absl::ReaderMutexLock lock(&mutex);
           AwaitUntil(mutex, Clock::now() + std::chrono::milliseconds(1), [&] { return count < 0; });
         });
         InTurn(under(mutex), [&] {
           const absl::ReaderMutexLock lock(&mutex);
           if (count != 1) std::abort();
         });
         InTurn(under(mutex), [&] { InHandler(under(mutex)); });
       }},
      {"wrong-mutex", [&] { InTurn(under(mutex), under(another)); }},
      {"reader-lock", [&] { InTurn(under_reader_lock, under_reader_lock); }},
      {"condition", [&] { InTurn(under(another), await(1)); }},
      {"handler", [&] { InTurn(under(mutex), [&] { InHandler([&] { ++count; }); }); }},
      {"lock-order", [&] { InTurn(nested(mutex, another), nested(another, mutex)); }},
  };
  const auto found = cases.find(name);
  if (found == cases.end()) return 2;
  found->second();
  return 0;
}

}  // namespace
}  // namespace weightsync

int main(int argc, char** argv) { return weightsync::Run(argc == 2 ? argv[1] : ""); }
