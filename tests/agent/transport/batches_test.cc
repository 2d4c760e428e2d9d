#include "agent/transport/batches.h"

#include <gmock/gmock.h>

#include "tests/agent/model.h"

namespace weightsync::transport {
namespace {

using testing::ElementsAre;

Frame FrameOfBytes(std::string_view bytes, delta::Encoding encoding = delta::Encoding::kSparse) {
  return {{.label = {.from = 1}, .encoding = encoding}, bytes};
}

TEST(Batches, AWatchsDeltasShareADeliveryAndSplitAsTheyWere) {
  const std::vector<std::string> frames = {"a", "bc", "", std::string(1000, 'd'), "fgh"};
  const TestModel model(5);
  const PieceList& list = model.list();
  store::ChangeLog changes;
  for (uint32_t i = 0; i < list.size(); ++i) changes.Record(1, std::array{list.id(i)});
  changes.CloseThrough(1);
  const WatchedVersions versions{
      changes,
      [&](const PieceList&, uint32_t index, uint64_t, BatchBuilder& builder, pb::Delivery& out) {
        if (!frames[index].empty()) builder.Add(std::array{FrameOfBytes(frames[index])}, out);
      },
      [](const PieceList&, uint64_t) { return std::nullopt; }, [](uint64_t) { return absl::OkStatus(); }};
  pb::PieceQuery query;
  query.add_lists();
  query.mutable_watch()->set_max_bytes(1 << 20);
  const absl::Status ended =
      ServeWatch(versions, query, {&list}, LongWait(), [&](pb::PieceBatch&& batch, const Payload& payload) {
        EXPECT_EQ(batch.deliveries_size(), 1);
        EXPECT_EQ(payload.host_bytes, 1006);
        EXPECT_THAT(FramesOf(batch.deliveries(0), payload), ElementsAre("a", "bc", frames[3], "fgh"));
        return absl::CancelledError();
      });
  EXPECT_TRUE(absl::IsCancelled(ended));
}

TEST(Batches, SizesThatLieReachNoFurtherThanTheBytes) {
  const Payload payload{HeapBuffer(5), 5};
  std::memcpy(payload.host.get(), "abcde", 5);
  pb::Delivery delivery;
  delivery.set_offset(1);
  for (const uint32_t size : {0U, 2U, UINT32_MAX, 1U}) delivery.add_sizes(size);
  EXPECT_THAT(FramesOf(delivery, payload), ElementsAre("", "bc", "de", ""));
  delivery.set_offset(UINT32_MAX);
  EXPECT_THAT(FramesOf(delivery, payload), ElementsAre("", "", "", ""));
}

TEST(Batches, APieceThatIsDroppedLeavesNoByteBehindAndTheRestStayAligned) {
  BatchBuilder builder(nullptr, 1 << 20);
  for (const char letter : {'a', 'b', 'c'})
    std::ranges::fill(builder.AddWhole(1000, *builder.batch().add_deliveries()), letter);
  builder.Drop(*builder.batch().mutable_deliveries(1));
  const auto [batch, payload] = builder.Finish();
  std::string sent(reinterpret_cast<const char*>(payload.host.get()), payload.host_bytes);
  std::erase(sent, '\0');
  EXPECT_EQ(sent, std::string(1048, 'a') + std::string(1048, 'c'));
  EXPECT_LT(payload.host_bytes, 2 * (1048 + memory::kAlignment));
  const std::string_view last = FramesOf(batch->deliveries(2), payload).at(0);
  EXPECT_EQ(last, std::string(1048, 'c'));
  EXPECT_EQ(reinterpret_cast<uintptr_t>(delta::WholePayload(last).data()) % memory::kAlignment, 0);
}

TEST(Batches, ARouteLongerThanABufferGetsABatchOfItsOwn) {
  const std::string large(kBufferBytes / 2, 'x');
  const std::vector<Frame> route(3, FrameOfBytes(large));
  BatchBuilder builder(nullptr, 100);
  builder.Add(std::array{FrameOfBytes("first")}, *builder.batch().add_deliveries());
  EXPECT_FALSE(builder.Fits(store::SizeOf(route)));
  builder.Finish();
  ASSERT_TRUE(builder.Fits(store::SizeOf(route)));
  builder.Add(route, *builder.batch().add_deliveries());
  const auto [batch, payload] = builder.Finish();
  EXPECT_TRUE(FramesOf(batch->deliveries(0), payload) == std::vector<std::string_view>(3, large));
}

TEST(BufferPools, GiveABufferOutAgainOnlyOnceNothingHoldsItAndYieldToWhatIsRequired) {
  memory::Ledger ledger(256 << 20);
  const Account account{ledger, "sync"};
  BufferPool pool(account, "a test", memory::Sharing::kReadOnly);
  Bytes first = pool.TakeSpare(1);
  const std::byte* const place = first.get();
  const Bytes second = pool.TakeSpare(1);
  EXPECT_NE(second.get(), place);
  first = nullptr;
  EXPECT_EQ((first = pool.TakeSpare(kBufferBytes)).get(), place);
  pool.Discard(std::exchange(first, nullptr));
  EXPECT_EQ(ledger.Held("sync", Tag::kTransport), kBufferBytes);

  pool.TakeSpare(1);
  for (int version = 0; version < 3; ++version) {
    EXPECT_EQ(ledger.Held("sync", Tag::kTransport), 2 * kBufferBytes);
    pool.Age();
  }
  EXPECT_EQ(ledger.Held("sync", Tag::kTransport), kBufferBytes) << "only the one that is still held";

  pool.TakeSpare(1);
  const absl::StatusOr<Grant> rest =
      account.Acquire(Tag::kStore, "a store", account.Headroom() + kBufferBytes);
  ASSERT_OK(rest.status());
  EXPECT_EQ(pool.TakeSpare(1), nullptr);
}

}  // namespace
}  // namespace weightsync::transport
