#include "agent/memory/cgroup.h"

#include <gmock/gmock.h>

#include "agent/memory/ledger.h"
#include "tests/fixture_folder.h"

namespace weightsync::memory {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr char kV2Mount[] =
    "30 20 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";

class CgroupTest : public testing::Test {
 protected:
  void Join(const std::string& memberships, const std::string& mounts) {
    root_.Write("proc/self/cgroup", memberships);
    root_.Write("proc/self/mountinfo", "20 1 8:1 / / rw - ext4 /dev/sda1 rw\nnonsense\n" + mounts);
  }

  void V2(const std::string& group, const std::string& limit, int64_t current, int64_t inactive = 0) {
    const std::string folder = "sys/fs/cgroup" + group;
    root_.Write(folder + "/memory.max", limit + "\n");
    root_.Write(folder + "/memory.current", std::to_string(current) + "\n");
    root_.Write(folder + "/memory.stat",
                "anon 1\nfile 999999\nshmem 5\ninactive_file " + std::to_string(inactive));
    root_.Write(folder + "/memory.events", "oom 9\noom_kill 2\noom_group_kill 7\n");
  }

  std::tuple<std::optional<int64_t>, int64_t, int64_t> Read() {
    const CgroupMemory memory = Cgroup::Own(root_.path()).Read().value_or(CgroupMemory{-1, -1, -1});
    return {memory.limit, memory.used, memory.oom_kills};
  }

  FixtureFolder root_;
};

TEST_F(CgroupTest, OnlyTheInactivePageCacheCountsAsRoom) {
  Join("0::/\n", kV2Mount);
  V2("", "1000", 900, 300);
  EXPECT_EQ(Read(), std::tuple(1000, 600, 2));
}

TEST_F(CgroupTest, APrivilegedContainerTakesTheAncestorWithTheLeastRoom) {
  Join("0::/pods/pod:1/agent\n", kV2Mount);
  V2("/pods", "9000", 8900);
  V2("/pods/pod:1", "2000", 500);
  V2("/pods/pod:1/agent", "max", 400);
  EXPECT_EQ(Read(), std::tuple(9000, 8900, 2));
  V2("/pods", "max", 8900);
  EXPECT_EQ(Read(), std::tuple(2000, 500, 2));
  V2("/pods/pod:1", "max", 500);
  EXPECT_EQ(Read(), std::tuple(std::nullopt, 400, 2));
}

TEST_F(CgroupTest, AHybridMachineIsReadByV1AndThePathAgainstTheMountsRoot) {
  Join("0::/other\n4:cpu,memory:/docker/abc/job\n1:name=systemd:/x\n",
       std::string(kV2Mount) + "31 20 0:27 /docker/abc /pids rw - cgroup cgroup rw,pids\n" +
           "32 20 0:28 /elsewhere /wrong rw - cgroup cgroup rw,cpu,memory\n" +
           "33 20 0:28 /docker/abc /my\\040memory rw - cgroup cgroup rw,cpu,memory\n");
  V2("/other", "1", 1);
  root_.Write("my memory/job/memory.limit_in_bytes", "9223372036854771712\n");
  root_.Write("my memory/job/memory.usage_in_bytes", "700\n");
  root_.Write("my memory/job/memory.oom_control", "oom_kill_disable 1\nunder_oom 0\noom_kill 4\n");
  root_.Write("my memory/job/memory.stat",
              "inactive_file 1\ntotal_inactive_file 200\nhierarchical_memory_limit 9223372036854771712\n");
  EXPECT_EQ(Read(), std::tuple(std::nullopt, 500, 4));
  root_.Write("my memory/job/memory.stat", "hierarchical_memory_limit 4096\n");
  EXPECT_EQ(Read(), std::tuple(4096, 700, 4));
}

TEST_F(CgroupTest, WhatCannotBeReadIsNoLimit) {
  EXPECT_FALSE(Cgroup::Own(root_.path()).Read());
  V2("", "1000", 900);
  Join("0::/../outside\n", kV2Mount);
  EXPECT_FALSE(Cgroup::Own(root_.path()).Read());
  Join("0::/\n", kV2Mount);
  root_.Write("sys/fs/cgroup/memory.current", "");
  EXPECT_FALSE(Cgroup::Own(root_.path()).Read());
}

TEST_F(CgroupTest, GrantsThatAreNotYetTouchedCountAgainstItsHeadroom) {
  constexpr int64_t kGiB = 1024 * kMiB;
  V2("", std::to_string(100 * kGiB), 20 * kGiB);
  Ledger ledger(1000 * kGiB, Cgroup({root_.path() / "sys/fs/cgroup"}));
  EXPECT_EQ(ledger.Limit("a"), 100 * kGiB);
  const Grant first = ledger.Acquire("a", Tag::kStore, "first", 50 * kGiB).value();
  absl::SleepFor(absl::Milliseconds(150));  // Until it reads the cgroup again.
  EXPECT_THAT(std::string(ledger.Acquire("a", Tag::kStore, "second", 50 * kGiB).status().message()),
              testing::HasSubstr("the headroom in the agent's cgroup, which uses 20.0 GiB of 100.0 GiB"));
  EXPECT_TRUE(ledger.Acquire("a", Tag::kStore, "third", 25 * kGiB).ok());
}

}  // namespace
}  // namespace weightsync::memory
