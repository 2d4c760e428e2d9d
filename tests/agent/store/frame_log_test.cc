#include "agent/store/frame_log.h"

#include "agent/delta/frame.h"
#include "tests/agent/model.h"

namespace weightsync::store {
namespace {

class FrameLogTest : public testing::Test {
 protected:
  static constexpr int64_t kFrameBytes = 64 << 10;

  void Keep(uint64_t version, const Frame& frame) { ASSERT_OK(log_.Add(version, frame.header, frame.bytes)); }
  // Adds a frame that leads from the fingerprint `version - 1` to `version`.
  absl::Status Add(uint64_t version, uint64_t piece, int64_t size = kFrameBytes) {
    std::string bytes(size, 'x');
    const delta::FrameHeader header{{piece, version - 1, version}, delta::Encoding::kSparse, 2, 1 << 19, 1};
    delta::SealFrame(header, bytes);
    return log_.Add(version, header, bytes);
  }
  uint64_t At(uint64_t version) const { return model_.Fingerprint(0, version); }
  static int64_t Length(const std::optional<std::vector<Frame>>& route) {
    return route ? std::ssize(*route) : -1;
  }

  const TestModel model_{2};
  memory::Ledger ledger_{1 << 30};
  FrameLog log_{{ledger_, "sync"}, "test"};
};

TEST_F(FrameLogTest, PrefersDeltasAndNeverReplaysOneForARepair) {
  const uint64_t id = model_.list().id(0);
  Keep(2, model_.Delta(0, 1, 2));
  Keep(3, model_.Delta(0, 2, 3));
  Keep(4, model_.Whole(0, 4));
  Keep(5, model_.Delta(0, 4, 5));
  EXPECT_EQ(Length(log_.Route(id, At(3), At(3))), 0);
  EXPECT_EQ(Length(log_.Route(id, At(1), At(3))), 2);
  EXPECT_EQ(Length(log_.Route(id, At(3), At(1))), -1);
  EXPECT_EQ(Length(log_.Route(id, At(4), At(5))), 1);
  EXPECT_EQ(Length(log_.Replay(id, At(1), At(5))), 2);
  EXPECT_EQ(Length(log_.Replay(id, std::nullopt, At(4))), 1);
  EXPECT_EQ(Length(log_.Replay(id, std::nullopt, At(5))), -1);
  log_.DropThrough(2);
  EXPECT_FALSE(log_.Find(2, id));
  EXPECT_TRUE(log_.Find(3, id));
}

TEST_F(FrameLogTest, ARouteThatRepeatsSkipsOrReordersIsRefused) {
  const Frame first = model_.Delta(0, 1, 2);
  const Frame second = model_.Delta(0, 2, 3);
  const PieceList& list = model_.list();
  std::vector<Frame> route = {first, second};
  ASSERT_OK(CheckRoute(route, list, 0, At(1), At(3)));
  for (const std::vector<Frame>& wrong :
       {std::vector{first, first, second}, {second, first}, {second}, {first}, {}})
    EXPECT_FALSE(CheckRoute(wrong, list, 0, At(1), At(3)).ok());
  EXPECT_FALSE(CheckRoute(route, list, 0, std::nullopt, At(3)).ok());
  EXPECT_FALSE(CheckRoute(route, list, 1, At(1), At(3)).ok());
  route[0].header.width = 4;
  EXPECT_FALSE(CheckRoute(route, list, 0, At(1), At(3)).ok());
}

TEST_F(FrameLogTest, EvictsOlderVersionsBeforeItRefusesANewOne) {
  // Two frames and their index.
  ledger_.SetLimit("sync", 2 * kFrameBytes + kFrameBytes / 4);
  for (uint64_t version : {1, 2, 3}) ASSERT_OK(Add(version, 0));
  EXPECT_FALSE(log_.Route(0, 0, 3));
  EXPECT_TRUE(log_.Route(0, 1, 3));
  ASSERT_OK(Add(3, 1));
  EXPECT_TRUE(absl::IsResourceExhausted(Add(3, 2)));
  EXPECT_TRUE(log_.Route(0, 2, 3));
}

TEST_F(FrameLogTest, OlderVersionsMakeRoomForTheIndexToo) {
  ASSERT_OK(Add(1, 0));
  ASSERT_OK(Add(2, 0, 64));
  ledger_.SetLimit("sync", ledger_.Held("sync"));
  for (uint64_t piece = 1; piece < 500; ++piece) ASSERT_OK(Add(2, piece, 64));
  EXPECT_FALSE(log_.Find(1, 0));
}

TEST_F(FrameLogTest, HoldsABoundedNumberOfVersionsAndYieldsThemAll) {
  ledger_.SetLimit("sync", 1 << 24);
  for (uint64_t version = 1; version <= kMaxHeldVersions + 1; ++version) ASSERT_OK(Add(version, 0));
  EXPECT_FALSE(log_.Find(1, 0));
  EXPECT_TRUE(log_.Find(2, 0));
  EXPECT_TRUE(ledger_.Acquire("sync", Tag::kStore, "a copy", 1 << 24, Need::kCopy).ok());
}

}  // namespace
}  // namespace weightsync::store
