#include "agent/distribute/piece_cache.h"

#include "tests/agent/nodes.h"

namespace weightsync::distribute {
namespace {

// Two ranks of one lane take a first version, of which the node has room for an eighth.
class PieceCacheTest : public testing::Test {
 protected:
  static constexpr int kPieces = 32;
  static constexpr int64_t kLimit = 4 * kBlockBytes;

  PieceCacheTest() {
    node_.ledger.SetLimit("sync", kLimit);
    for (const uint64_t member : {1, 2}) cache_.SetReader(member, {{kTestLane, 0, false}});
  }

  void Read(ReaderDouble& reader) {
    CachedSource cached(node_.parts, &upstream_);
    ASSERT_OK(reader.Get({&cached, &direct_}));
    EXPECT_EQ(reader.pieces, reader.requests.size());
  }
  // Both read at once. Neither has a piece before the second has asked.
  void ReadTogether() {
    std::atomic<bool> asked = false;
    upstream_.tamper = [&](Delivery&) { Eventually([&] { return asked.load(); }); };
    second_.search.idle = [&] { return asked = true, absl::OkStatus(); };
    const std::jthread first([&] { Read(first_); });
    Eventually([&] { return upstream_.calls > 0; });
    Read(second_);
  }

  const TestModel model_{kPieces, kBlockBytes / 2};
  const TestNetwork network_;
  TestNode node_{"node", network_};
  PieceCache& cache_ = node_.parts.cache;
  SourceDouble upstream_{model_};
  SourceDouble direct_{model_};  // For what the cache leaves out.
  ReaderDouble first_{model_, 0, 1};
  ReaderDouble second_{model_, 0, 1};
};

TEST_F(PieceCacheTest, CountsTheReadersThatWantTheSameAndThoseOfTheHostCopyAsOne) {
  for (const uint64_t member : {3, 4}) cache_.SetReader(member, {{kTestLane, 0, true}});
  cache_.SetReader(5, {{kTestLane + 1, 0, false}});
  cache_.SetReader(6, {{kTestLane, 1, false}});
  EXPECT_EQ(cache_.LocalReaders(first_.search), 3);
  first_.search.fresh = false;
  EXPECT_EQ(cache_.LocalReaders(first_.search), 0);
  first_.search.version.number = 2;
  EXPECT_EQ(cache_.LocalReaders(first_.search), 1);
}

TEST_F(PieceCacheTest, ALoneReaderCostsNoMemory) {
  cache_.SetReader(2, std::nullopt);
  Read(first_);
  EXPECT_EQ(direct_.sent, kPieces);
  EXPECT_EQ(node_.ledger.Peak("sync"), 0);
}

TEST_F(PieceCacheTest, ReadersShareOneFetchInTheLeastWindow) {
  node_.ledger.SetLimit("sync", RelayWindowBytes(0));
  ReadTogether();
  EXPECT_EQ(upstream_.sent, kPieces);
  EXPECT_EQ(direct_.sent, 0);
  EXPECT_EQ(node_.ledger.Held("sync"), 0);
}

TEST_F(PieceCacheTest, FramesStayForALateReaderUntilItHasHadThem) {
  node_.ledger.SetLimit("sync", std::nullopt);
  Read(first_);
  Read(second_);
  EXPECT_EQ(upstream_.sent + direct_.sent, kPieces);
  EXPECT_EQ(node_.ledger.Held("sync", Tag::kStaging), 0);
}

TEST_F(PieceCacheTest, AnOlderVersionIsNotKeptBesideANewerOne) {
  node_.ledger.SetLimit("sync", std::nullopt);
  ReaderDouble newer{model_, 0, 2};
  Read(newer);
  const int64_t one_copy = node_.ledger.Held("sync", Tag::kStaging);
  ASSERT_GE(one_copy, kPieces * kBlockBytes);
  Read(first_);
  EXPECT_EQ(direct_.sent, kPieces);
  EXPECT_EQ(node_.ledger.Held("sync", Tag::kStaging), one_copy);
}

TEST_F(PieceCacheTest, AFetchThatHasGivenEverythingIsLeftToEndAndSoKeepsItsLink) {
  node_.ledger.SetLimit("sync", std::nullopt);
  absl::Status interrupted = absl::UnknownError("it never ended.");
  upstream_.at_end = [&](Search& search) {
    Eventually([&] { return first_.pieces == kPieces; });
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    interrupted = search.wait.interrupt.status();
  };
  Read(first_);
  EXPECT_EQ(interrupted, absl::OkStatus());
}

TEST_F(PieceCacheTest, AReaderThatNeverComesIsGivenUpAndMemoryIsBlamed) {
  node_.timeout = std::chrono::seconds(1);
  Read(first_);
  EXPECT_EQ(upstream_.sent, kPieces);
  EXPECT_EQ(direct_.sent, 0);
  EXPECT_TRUE(absl::IsResourceExhausted(first_.stats.unshared));
  cache_.KeepOnly([](uint64_t version) { return version > 1; });
  EXPECT_EQ(node_.ledger.Held("sync"), 0);
}

TEST_F(PieceCacheTest, AReaderThatStallsIsLeftToFetchForItself) {
  node_.timeout = std::chrono::seconds(1);
  second_.on_piece = [&] { return Eventually([&] { return first_.pieces == kPieces; }), absl::OkStatus(); };
  ReadTogether();
  EXPECT_EQ(upstream_.sent, kPieces);
  EXPECT_EQ(direct_.sent, kPieces - 1);
}

TEST_F(PieceCacheTest, ItsFramesYieldToARequiredGrant) {
  first_.requests.resize(3);
  Read(first_);
  EXPECT_GT(node_.ledger.Held("sync"), 3 * kBlockBytes);
  EXPECT_TRUE(node_.account.Acquire(Tag::kStore, "a call", kLimit).ok());
}

TEST_F(PieceCacheTest, WithNoRoomEachReaderFetchesForItself) {
  node_.ledger.SetLimit("sync", kBlockBytes / 2);
  Read(first_);
  EXPECT_EQ(upstream_.calls, 0);
  EXPECT_TRUE(absl::IsResourceExhausted(first_.stats.unshared));
}

}  // namespace
}  // namespace weightsync::distribute
