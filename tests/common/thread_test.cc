#include "common/thread.h"

#include <gmock/gmock.h>
#include <pthread.h>

#include <latch>

#include "common/rpc.h"

namespace weightsync {
namespace {

// While it lives, each new thread asks for a stack that no machine has.
class NoNewThreads {
 public:
  NoNewThreads() {
    pthread_getattr_default_np(&usual_);
    pthread_attr_t impossible;
    pthread_attr_init(&impossible);
    pthread_attr_setstacksize(&impossible, size_t{1} << 60);
    pthread_setattr_default_np(&impossible);
    pthread_attr_destroy(&impossible);
  }
  ~NoNewThreads() {
    pthread_setattr_default_np(&usual_);
    pthread_attr_destroy(&usual_);
  }

 private:
  pthread_attr_t usual_{};
};

struct EndlessStreamDouble {
  static bool Read(int*) { return true; }
  static bool Write(int) { return true; }
};

TEST(StartThread, ARefusalIsAnErrorThatSaysWhatToDo) {
  const NoNewThreads none;
  const absl::Status status = StartThread("a test", [] {}).status();
  EXPECT_TRUE(absl::IsUnavailable(status));
  EXPECT_THAT(std::string(status.message()),
              testing::ContainsRegex("a thread for a test: .*Raise its limit"));
}

TEST(RunSideBySide, RunsAllAtOnceAndWaitsForThem) {
  std::latch all(3);
  std::vector<size_t> seen(3);
  const auto work = [&](size_t i) {
    all.arrive_and_wait();
    seen[i] = i + 1;
  };
  EXPECT_EQ(RunSideBySide("a test", seen.size(), work), absl::OkStatus());
  EXPECT_THAT(seen, testing::ElementsAre(1, 2, 3));
}

TEST(Converse, WithoutAThreadItFailsAndClosesTheOutbox) {
  const NoNewThreads none;
  EndlessStreamDouble stream;
  Queue<int> outbox;
  EXPECT_TRUE(absl::IsUnavailable(Converse<int>(
      stream, outbox, [](int&&) { FAIL(); }, [] {})));
  EXPECT_TRUE(outbox.closed());
}

}  // namespace
}  // namespace weightsync
