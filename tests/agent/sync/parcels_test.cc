#include "agent/sync/parcels.h"

#include <gmock/gmock.h>

namespace weightsync {
namespace {

using testing::ElementsAre;

TEST(Parcels, AFeedJoinsSmallFramesAndTheySplitAsTheyWere) {
  const std::vector<std::string> frames = {"a", "bc", std::string(1 << 16, 'd'), "e", "fgh"};
  Journal journal;
  journal.Open(1);
  pb::FeedRequest request;
  request.set_max_bytes(1 << 20);
  for (size_t i = 0; i < frames.size(); ++i) {
    const Piece piece(i, Box::Whole({1}), 0);
    *request.add_pieces() = piece.ToMessage();
    const Journal::Entry change[] = {{.id = piece.id, .fingerprint = i, .changed = true}};
    journal.Record(1, change);
  }
  journal.CloseThrough(1);
  const auto resolve = [&](const Piece&, const Journal::Entry& change, pb::Delivery& out) {
    out.add_frames(frames[change.fingerprint]);
  };
  pb::Parcel sent;
  Interrupt never;
  const absl::Status ended = ServeFeed({journal, resolve, [](uint64_t) { return absl::OkStatus(); }}, request,
                                       {Time::max(), never}, [&](pb::Parcel&& parcel, const Cargo&) {
                                         sent = std::move(parcel);
                                         return absl::CancelledError();
                                       });
  ASSERT_TRUE(absl::IsCancelled(ended));
  ASSERT_EQ(sent.deliveries_size(), 1);
  EXPECT_THAT(sent.deliveries(0).frames(), ElementsAre("abc", frames[2], "efgh"));
  EXPECT_THAT(SplitFrames(sent.deliveries(0)), testing::ElementsAreArray(frames));
}

TEST(Parcels, SizesThatLieReachNoFurtherThanTheBytes) {
  pb::Delivery delivery;
  for (const char* run : {"abc", "de"}) delivery.add_frames(run);
  EXPECT_THAT(SplitFrames(delivery), ElementsAre("abc", "de"));
  for (const uint32_t size : {0U, 2U, UINT32_MAX, 1U}) delivery.add_sizes(size);
  EXPECT_THAT(SplitFrames(delivery), ElementsAre("", "ab", "c", "d", "e"));
}

}  // namespace
}  // namespace weightsync
