#include "agent/distribute/fetcher.h"

#include "tests/agent/model.h"

namespace weightsync::distribute {
namespace {

class FetcherTest : public testing::Test {
 protected:
  const TestModel model_{4};
  ReaderDouble reader_{model_, 0, 1};
  SourceDouble half_{model_, 2};
  SourceDouble all_{model_};
  SourceDouble spare_{model_};
};

TEST_F(FetcherTest, AsksEachSourceInTurnForWhatIsStillMissing) {
  ASSERT_OK(reader_.Get({&half_, nullptr, &all_, &spare_}));
  EXPECT_EQ(reader_.pieces, 4);
  EXPECT_EQ(half_.sent, 2);
  EXPECT_EQ(all_.sent, 2);
  EXPECT_EQ(spare_.calls, 0);
}

TEST_F(FetcherTest, ASourcesFailureCountsOnlyIfSomethingStaysMissing) {
  half_.result = Unavailable("it hung up.");
  EXPECT_EQ(reader_.Get({&half_}), half_.result);
  ASSERT_OK(reader_.Get({&half_, &all_}));
  EXPECT_EQ(reader_.pieces, 4);
}

TEST_F(FetcherTest, ARemoteSourceThatBreaksOffIsAskedAgainWhileThatHelps) {
  half_.address = "peer";
  half_.result = Unavailable("it hung up.");
  EXPECT_EQ(reader_.Get({&half_}), half_.result);
  EXPECT_EQ(half_.calls, 2);
}

TEST_F(FetcherTest, ADamagedFrameIsCountedAndFetchedAgain) {
  all_.address = "peer";
  all_.tamper = [&](Delivery& delivery) {
    delivery.checksums = all_.sent == 2 ? CheckError("bad") : absl::OkStatus();
  };
  ASSERT_OK(reader_.Get({&all_, &spare_}));
  EXPECT_EQ(reader_.pieces, 4);
  EXPECT_EQ(reader_.stats.damaged_frames, 1);
  EXPECT_EQ(all_.sent, 5);
}

TEST_F(FetcherTest, FramesOfAnotherPieceOrVersionNeverReachTheReader) {
  all_.address = "peer";
  all_.tamper = [&](Delivery& delivery) { delivery.frames = {model_.Whole(0, 2)}; };
  ASSERT_OK(reader_.Get({&all_}));
  EXPECT_EQ(reader_.pieces, 0);
  EXPECT_EQ(all_.calls, 4);
  EXPECT_TRUE(Says(reader_.requests[0].damage, "another version"));
  EXPECT_TRUE(Says(reader_.requests[1].damage, "from the agent at peer"));
}

TEST_F(FetcherTest, TheReadersErrorOrAnInterruptEndsTheSearch) {
  reader_.on_piece = [] { return absl::AbortedError("the rank has gone."); };
  EXPECT_TRUE(absl::IsAborted(reader_.Get({&all_, &spare_})));
  EXPECT_EQ(all_.sent, 1);
  Interrupt interrupt;
  interrupt.Raise(absl::CancelledError());
  Search search{{1, kTestIncarnation},    kTestLane,    Search::Reader::kTakesFrames, true,
                {Time::max(), interrupt}, reader_.stats};
  ManifestRequest request{&model_.list()};
  EXPECT_TRUE(absl::IsCancelled(Fetcher({&spare_}).Describe(search, std::array{&request})));
  EXPECT_EQ(spare_.calls, 0);
}

TEST_F(FetcherTest, AManifestOfAnotherIncarnationOrSizeIsNoAnswer) {
  const TestModel shorter(3);
  SourceDouble wrong(shorter);
  Fetcher fetcher({&wrong, &all_, &spare_});
  EXPECT_TRUE(reader_.Describe(fetcher));
  EXPECT_EQ(spare_.calls, 0);
  ++reader_.search.version.incarnation;
  EXPECT_FALSE(reader_.Describe(fetcher));
}

}  // namespace
}  // namespace weightsync::distribute
