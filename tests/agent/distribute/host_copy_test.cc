#include "agent/distribute/host_copy.h"

#include "tests/agent/nodes.h"

namespace weightsync::distribute {
namespace {

class HostCopyTest : public NodesTest {
 protected:
  using Use = HostCopy::Use;

  HostCopyTest() {
    Publish(1);
    EXPECT_TRUE(Claim(1).ok());
  }

  absl::Status Claim(uint64_t member) {
    return copy_.AddClaim(member, interest_, 1, node_.account.For(Need::kCopy));
  }
  void Publish(uint64_t version) {
    trainer_.Publish(version);
    copy_.Commit({version, kTestIncarnation});
  }
  // How many pieces of the version the copy alone gives, once it has tried to reach that.
  uint32_t Gives(uint64_t version) {
    HostCopy::Reader source(copy_, std::chrono::minutes(1));
    ReaderDouble reader(model_, 0, version);
    EXPECT_TRUE(reader.Get({&source}).ok());
    return reader.pieces;
  }

  HostCopy& copy_ = node_.parts.host_copy;
};

TEST_F(HostCopyTest, ItFetchesWhatIsEmptyOnlyForAnEngineThatCannotFillIt) {
  EXPECT_EQ(Gives(1), 0);
  copy_.SetUse(1, Use::kLoading);
  EXPECT_EQ(Gives(1), 4);
  EXPECT_EQ(egress_.frames, 4);
}

TEST_F(HostCopyTest, ItRollsForwardForASleepingEngineAndSaysSo) {
  copy_.SetUse(1, Use::kAsleep, /*reported=*/true);
  for (const uint64_t version : {1, 2, 3}) {
    if (version > 1) Publish(version);
    EXPECT_TRUE(Eventually([&] { return node_.progress.Pop(Clock::now()) == std::pair(version, true); }));
    EXPECT_EQ(Gives(version), 4);
  }
  EXPECT_EQ(egress_.frames, 3 * 4);
}

TEST_F(HostCopyTest, APinKeepsItAtThatVersion) {
  copy_.SetUse(1, Use::kLoading);
  std::shared_ptr<const void> pin = copy_.Pin({1, kTestIncarnation}, LongWait());
  Publish(2);
  EXPECT_EQ(Gives(1), 4);
  pin.reset();
  EXPECT_TRUE(Eventually([&] { return copy_.passed() == 2; }));
  EXPECT_NE(copy_.Find(model_.list().id(3), model_.Fingerprint(3, 2)), nullptr);
}

TEST_F(HostCopyTest, AQueryForAVersionToComeDoesNotStopIt) {
  copy_.SetUse(1, Use::kLoading);
  copy_.Pin({1000, kTestIncarnation}, LongWait());
  Publish(2);
  EXPECT_EQ(Gives(2), 4);
}

TEST_F(HostCopyTest, RanksShareOneCopyWhichOutlastsThemUntilTheirTimeIsUp) {
  const int64_t held = node_.ledger.Held("sync");
  ASSERT_OK(Claim(2));
  EXPECT_EQ(node_.ledger.Held("sync"), held);
  copy_.Drop(1);
  copy_.Leave(2, Time::max());
  Publish(2);
  EXPECT_EQ(Gives(2), 4);
  copy_.Leave(2, Clock::now());
  EXPECT_TRUE(Eventually([&] { return !copy_.claimed() && node_.ledger.Held("sync") == 0; }));
}

TEST_F(HostCopyTest, ItYieldsToARequiredGrantUnlessAnEngineReliesOnIt) {
  const int64_t held = node_.ledger.Held("sync");
  node_.ledger.SetLimit("sync", held);
  copy_.Protect(1, Use::kRelying);
  EXPECT_FALSE(node_.account.Acquire(Tag::kWindow, "a rank", held).ok());
  copy_.Protect(1, Use::kAsleep);
  EXPECT_FALSE(node_.account.For(Need::kCopy).Acquire(Tag::kStore, "another copy", held).ok());
  const absl::StatusOr<Grant> grant = node_.account.Acquire(Tag::kWindow, "a rank", held);
  EXPECT_TRUE(grant.ok());
  EXPECT_TRUE(copy_.PiecesOf(1) == nullptr);
  EXPECT_TRUE(absl::IsResourceExhausted(Claim(1)));
}

}  // namespace
}  // namespace weightsync::distribute
