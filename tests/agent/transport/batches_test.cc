#include "agent/transport/batches.h"

#include <gmock/gmock.h>

#include "tests/agent/model.h"

namespace weightsync::transport {
namespace {

using testing::ElementsAre;

TEST(Batches, AWatchJoinsSmallFramesAndTheySplitAsTheyWere) {
  const std::vector<std::string> frames = {"a", "bc", std::string(1 << 16, 'd'), "e", "fgh"};
  const TestModel model(5);
  const PieceList& list = model.list();
  store::ChangeLog changes;
  for (uint32_t i = 0; i < list.size(); ++i) changes.Record(1, std::array{list.id(i)});
  changes.CloseThrough(1);
  const WatchedVersions versions{
      changes,
      [&](const PieceList&, uint32_t index, uint64_t, pb::Delivery& out) { out.add_frames(frames[index]); },
      [](const PieceList&, uint64_t) { return std::nullopt; }, [](uint64_t) { return absl::OkStatus(); }};
  pb::PieceQuery query;
  query.add_lists();
  query.mutable_watch()->set_max_bytes(1 << 20);
  pb::PieceBatch sent;
  const absl::Status ended =
      ServeWatch(versions, query, {&list}, LongWait(), [&](pb::PieceBatch&& batch, const DeviceBuffer&) {
        sent = std::move(batch);
        return absl::CancelledError();
      });
  ASSERT_TRUE(absl::IsCancelled(ended));
  ASSERT_EQ(sent.deliveries_size(), 1);
  EXPECT_THAT(sent.deliveries(0).frames(), ElementsAre("abc", frames[2], "efgh"));
  EXPECT_THAT(SplitFrames(sent.deliveries(0)), testing::ElementsAreArray(frames));
}

TEST(Batches, SizesThatLieReachNoFurtherThanTheBytes) {
  pb::Delivery delivery;
  for (const char* run : {"abc", "de"}) delivery.add_frames(run);
  EXPECT_THAT(SplitFrames(delivery), ElementsAre("abc", "de"));
  for (const uint32_t size : {0U, 2U, UINT32_MAX, 1U}) delivery.add_sizes(size);
  EXPECT_THAT(SplitFrames(delivery), ElementsAre("", "ab", "c", "d", "e"));
}

}  // namespace
}  // namespace weightsync::transport
