#include "agent/update/offloader.h"

#include "tests/agent/engine.h"

namespace weightsync::update {
namespace {

// It only has a spec, and keeps the reasons that it is given.
struct CallDouble final : RankCall {
  explicit CallDouble(const Spec& spec) : RankCall(std::make_shared<Spec>(spec)) {}

  Wait NewWait() override { return LongWait(); }
  absl::StatusOr<pb::Directive> NextDirective() override { return absl::UnimplementedError(""); }
  void SendDone(pb::Done) override {}
  absl::Status Withdraw(pb::Call::Kind, uint64_t) override { return absl::UnimplementedError(""); }
  void SetVersion(uint64_t, bool) override {}
};

class OffloaderTest : public EngineTest {
 protected:
  static pb::Join JoinOfGroup() {
    pb::Join join;
    join.set_group("default");
    return join;
  }

  void Take(uint64_t version) {
    node_.parts.host_copy.Commit({version, kTestIncarnation});
    ASSERT_OK(Update(version).status());
    newest_.set_version(version);
  }
  absl::StatusOr<Offloader::Secured> Offload(uint64_t held) {
    return offloader_.Offload(held, newest_, /*own_load=*/held == 0, call_, wait_);
  }
  void LoseMemory() {
    for (TestModel::Values& values : rank_.values) std::ranges::fill(values, 0xdead);
  }

  CallDouble call_{Spec()};
  pb::Outcome newest_;
  Offloader offloader_{services_, kTestMember, JoinOfGroup(), engine_, updater_, call_.spec()};
};

TEST_F(OffloaderTest, AnEngineWakesFromItsNodeWhenTheTrainerHasNothing) {
  Take(1);
  const Offloader::Secured secured = Offload(1).value();
  EXPECT_EQ(secured.version, 1);
  EXPECT_EQ(secured.report.wire_bytes(), model_.list().bytes());
  offloader_.Sleep(/*secured=*/false);
  LoseMemory();
  trainer_.store.Release();
  EXPECT_FALSE(offloader_.Wake(call_.spec(), wait_).value());
  Take(1);
  EXPECT_TRUE(Holds(1));
  offloader_.OnUpdated();
  EXPECT_EQ(Offload(1).value().report.wire_bytes(), 0);
}

TEST_F(OffloaderTest, BeforeAnyVersionItKeepsTheEnginesOwnLoad) {
  EXPECT_EQ(Offload(0).value().report.saved_bytes(), model_.list().bytes());
  LoseMemory();
  EXPECT_TRUE(offloader_.Wake(call_.spec(), wait_).value());
  EXPECT_TRUE(Holds(0));
}

TEST_F(OffloaderTest, AnEngineThatNoLongerHoldsItsVersionMustKeepItsMemory) {
  Take(1);
  rank_.values[2][100] = 5;
  const absl::Status failure = Offload(1).status();
  EXPECT_TRUE(absl::IsDataLoss(failure) && Says(failure, "w1002")) << failure;
  EXPECT_FALSE(offloader_.has_copy());
}

TEST_F(OffloaderTest, WithNoRoomItFailsUnlessTheTrainersNodesHaveTheVersion) {
  Take(1);
  node_.ledger.SetLimit("sync", 1);
  EXPECT_TRUE(absl::IsResourceExhausted(Offload(1).status()));
  newest_.set_kind(pb::Outcome::STORED);
  EXPECT_EQ(Offload(1).value().version, 0);
  EXPECT_TRUE(call_.fallbacks.contains(pb::Reason::BUDGET));
}

}  // namespace
}  // namespace weightsync::update
