#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <fstream>

#include "common/thread_pool.h"

namespace weightsync {
namespace {

// The cgroup tree is a folder of plain files.
class UsableCpusTest : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void Put(const std::string& path, const std::string& text) {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text;
  }

  static int Affinity() {
    cpu_set_t mask;
    sched_getaffinity(0, sizeof(mask), &mask);
    return CPU_COUNT(&mask);
  }

  const std::filesystem::path root_ = testing::TempDir() + "cpus-" + std::to_string(getpid());
};

TEST_F(UsableCpusTest, IsTheAffinityWithoutAQuota) {
  EXPECT_EQ(UsableCpus(root_), Affinity());
  Put("proc/self/cgroup", "0::/pod\n");
  Put("sys/fs/cgroup/pod/cpu.max", "max 100000\n");
  EXPECT_EQ(UsableCpus(root_), Affinity());
}

TEST_F(UsableCpusTest, TakesTheTightestAncestorInV2AndRoundsUp) {
  Put("proc/self/cgroup", "0::/pod/container\n");
  Put("sys/fs/cgroup/pod/container/cpu.max", "800000 100000\n");
  Put("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  EXPECT_EQ(UsableCpus(root_), 1);
}

TEST_F(UsableCpusTest, FindsAV1QuotaAtTheMountOfAContainer) {
  Put("proc/self/cgroup", "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n");
  Put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000\n");
  Put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(UsableCpus(root_), 1);
}

}  // namespace
}  // namespace weightsync
