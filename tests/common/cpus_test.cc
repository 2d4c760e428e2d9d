#include <gtest/gtest.h>
#include <sched.h>

#include "common/thread_pool.h"
#include "tests/fixture_folder.h"

namespace weightsync {
namespace {

class UsableCpusTest : public testing::Test {
 protected:
  static int Affinity() {
    cpu_set_t mask;
    sched_getaffinity(0, sizeof(mask), &mask);
    return CPU_COUNT(&mask);
  }

  FixtureFolder root_;
};

TEST_F(UsableCpusTest, IsTheAffinityWithoutAQuota) {
  EXPECT_EQ(UsableCpus(root_.path()), Affinity());
  root_.Write("proc/self/cgroup", "0::/pod\n");
  root_.Write("sys/fs/cgroup/pod/cpu.max", "max 100000\n");
  EXPECT_EQ(UsableCpus(root_.path()), Affinity());
}

TEST_F(UsableCpusTest, TakesTheTightestAncestorInV2AndRoundsUp) {
  root_.Write("proc/self/cgroup", "0::/pod/container\n");
  root_.Write("sys/fs/cgroup/pod/container/cpu.max", "800000 100000\n");
  root_.Write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  EXPECT_EQ(UsableCpus(root_.path()), 1);
}

TEST_F(UsableCpusTest, FindsAV1QuotaAtTheMountOfAContainer) {
  root_.Write("proc/self/cgroup", "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n");
  root_.Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000\n");
  root_.Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(UsableCpus(root_.path()), 1);
}

}  // namespace
}  // namespace weightsync
