#include "agent/publish/live_tensor_reader.h"

#include "tests/agent/nodes.h"

namespace weightsync::publish {
namespace {

class LiveTensorReaderTest : public NodesTest {
 protected:
  LiveTensorReaderTest() { trainer_.Publish(1); }

  // The fingerprint of what it reads of the third piece.
  std::optional<uint64_t> Read(const std::optional<RankMemory>& rank) {
    const Wait wait = LongWait();
    const Piece piece = model_.list()[2];
    const auto blocks = trainer_.store.store().blocks();
    const StoredBlock& block = *blocks->Holding(piece);
    LiveTensorReader reader([&](uint64_t) { return rank; }, wait);
    reader.AllowBuffer(kBlockBytes);
    EXPECT_FALSE(reader.Stage(block, piece, {})) << "The rank has no GPU.";
    std::optional<uint64_t> read;
    reader.Read(block, piece.box, piece.salt, [&](const Contents& contents) { read = contents.fingerprint; });
    EXPECT_TRUE(reader.Finish().ok());
    return read;
  }
};

TEST_F(LiveTensorReaderTest, FingerprintsWhatTheRankHoldsNowAndNotWhatItPublished) {
  trainer_.Train(2);
  EXPECT_TRUE(Read(trainer_.rank.memory) == model_.Fingerprint(2, 2));
}

TEST_F(LiveTensorReaderTest, ARankOutsideACallReadsNothingAndThatIsNoError) {
  EXPECT_FALSE(Read(std::nullopt));
}

}  // namespace
}  // namespace weightsync::publish
