#include "agent/sync/inbox.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "agent/delta/header.h"
#include "agent/sync/apply.h"

namespace weightsync {
namespace {

using Values = std::vector<uint16_t>;
constexpr int64_t kElements = 4096;

// A test double for another agent: its feed is a script.
class ScriptedSupplierDouble final : public Supplier {
 public:
  explicit ScriptedSupplierDouble(std::vector<pb::Parcel> script) : script_(std::move(script)) {}

  absl::StatusOr<pb::Description> Describe(const pb::DescribeRequest&, const Wait&) override {
    return absl::UnimplementedError("only a feed");
  }
  absl::Status Fetch(const pb::FetchRequest&, Gpu*, const Wait&, const ParcelHandler&) override {
    return absl::UnimplementedError("only a feed");
  }
  absl::Status Feed(const pb::FeedRequest&, const Wait& wait, const ParcelHandler& handler) override {
    for (pb::Parcel& parcel : script_) EXPECT_TRUE(handler(std::move(parcel), nullptr).ok());
    script_.clear();
    wait.interrupt.Sleep(std::chrono::minutes(1));
    return absl::CancelledError();
  }

 private:
  std::vector<pb::Parcel> script_;
};

class InboxTest : public testing::Test {
 protected:
  // Version 1 is all zeros. Versions 2 and 3 change the same element, and 4 goes back to 2.
  InboxTest() : states_(5, Values(kElements)) {
    states_[2][7] = states_[4][7] = 1;
    states_[3][7] = 3;
    states_[3][9] = 2;
  }

  static View ViewOf(Values& values) {
    return View::Dense(reinterpret_cast<std::byte*>(values.data()), 2, {kElements});
  }
  uint64_t FingerprintOf(uint64_t version) {
    return CpuKernels().Fingerprint(ViewOf(states_[version]).AsConst(), {0}, piece_.salt);
  }

  pb::Parcel Delta(uint64_t version) {
    Changes changes;
    CpuKernels().Diff(ViewOf(states_[version]).AsConst(), ViewOf(states_[version - 1]).AsConst(), kElements,
                      changes);
    pb::Parcel parcel;
    parcel.set_version(version);
    parcel.add_deliveries()->add_frames(
        EncodeSparse({piece_.id, FingerprintOf(version - 1), FingerprintOf(version)}, kElements, changes)
            .value_or(""));
    return parcel;
  }

  // Feeds the script to an engine at version 1, and gives the route to `version` once the feed has ended.
  std::optional<std::vector<Frame>> Route(std::vector<pb::Parcel> script, uint64_t version) {
    constexpr uint64_t kLast = 99;
    script.emplace_back().set_version(kLast);
    script.back().set_closed(true);
    auto needs = std::make_shared<Needs>();
    needs->by_source["trainer"] = {std::make_shared<ScriptedSupplierDouble>(std::move(script)), {piece_}};
    Inbox inbox({ledger_, "sync"});
    inbox.Follow(1, needs, 1);
    Interrupt never;
    const Wait wait{Clock::now() + std::chrono::minutes(1), never};
    EXPECT_FALSE(inbox.Take("trainer", kLast, /*piece=*/0, std::nullopt, 0, wait, [] {}));
    return inbox.Take("trainer", version, piece_.id, FingerprintOf(1), FingerprintOf(version), wait, [] {});
  }

  Ledger ledger_{1 << 30};
  const Piece piece_{1, Box::Whole({kElements}), 2};
  std::vector<Values> states_;
};

TEST_F(InboxTest, D2DeltasThatComeTwiceOrOutOfOrderAreAppliedOnceInOrder) {
  std::vector<uint64_t> arrivals = {2, 2, 3, 4};
  do {
    for (const auto& [version, frames] : {std::pair(2, 1), std::pair(3, 2), std::pair(4, 1)}) {
      std::vector<pb::Parcel> script(arrivals.size());
      std::ranges::transform(arrivals, script.begin(), [&](uint64_t arrival) { return Delta(arrival); });
      const std::vector<Frame> route = Route(script, version).value_or(std::vector<Frame>());
      ASSERT_EQ(route.size(), frames);
      EXPECT_TRUE(CheckRoute(route, piece_, 2, FingerprintOf(1), FingerprintOf(version)).ok());
      Values engine = states_[1];
      for (const Frame& frame : route) {
        Changes changes;
        ASSERT_TRUE(DecodeSparse(frame.header, frame.bytes, changes).ok());
        CpuKernels().Patch(ViewOf(engine), changes, Direction::kForward);
      }
      EXPECT_EQ(engine, states_[version]);
    }
  } while (std::ranges::next_permutation(arrivals).found);
  EXPECT_EQ(ledger_.Held("sync", Tag::kStaging), 0);
}

TEST_F(InboxTest, ALostOrDamagedDeltaLeavesNoRoute) {
  EXPECT_FALSE(Route({Delta(3)}, 3));
  pb::Parcel damaged = Delta(2);
  damaged.mutable_deliveries(0)->mutable_frames(0)->back() ^= 1;
  EXPECT_FALSE(Route({damaged, Delta(3)}, 3));
}

TEST_F(InboxTest, D2ARouteThatRepeatsSkipsOrReordersIsRefused) {
  const std::vector<Frame> route = Route({Delta(2), Delta(3)}, 3).value_or(std::vector<Frame>());
  ASSERT_EQ(route.size(), 2);
  const Frame& first = route[0];
  const Frame& second = route[1];
  for (const std::vector<Frame>& wrong :
       {std::vector{first, first, second}, {second, first}, {second}, {first}, {}}) {
    EXPECT_FALSE(CheckRoute(wrong, piece_, 2, FingerprintOf(1), FingerprintOf(3)).ok());
  }
  EXPECT_FALSE(CheckRoute(route, piece_, 2, std::nullopt, FingerprintOf(3)).ok());
  EXPECT_FALSE(CheckRoute(route, piece_, 4, FingerprintOf(1), FingerprintOf(3)).ok());
  EXPECT_FALSE(CheckRoute(route, Piece(5, piece_.box, 2), 2, FingerprintOf(1), FingerprintOf(3)).ok());
}

TEST(FrameLog, EvictsOlderVersionsBeforeItRefusesANewOne) {
  std::string bytes(64 << 10, 'x');
  Ledger ledger(1 << 30);
  ledger.SetLimit("sync", 2 * std::ssize(bytes));
  FrameLog log({ledger, "sync"}, "test");
  const auto add = [&](uint64_t version, uint64_t piece) {
    const FrameHeader header{{piece, version - 1, version}, Encoding::kSparse, 2, 1 << 19, 1};
    SealFrame(header, bytes);
    return log.Add(version, header, bytes);
  };
  for (uint64_t version : {1, 2, 3}) EXPECT_TRUE(add(version, 0).ok());
  EXPECT_FALSE(log.Route(0, 0, 3));
  EXPECT_TRUE(log.Route(0, 1, 3));
  EXPECT_TRUE(add(3, 1).ok());
  EXPECT_TRUE(absl::IsResourceExhausted(add(3, 2)));
  EXPECT_TRUE(log.Route(0, 2, 3));
}

}  // namespace
}  // namespace weightsync
