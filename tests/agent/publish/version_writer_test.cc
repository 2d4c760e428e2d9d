#include "agent/publish/version_writer.h"

#include "tests/agent/nodes.h"

namespace weightsync::publish {
namespace {

class VersionWriterTest : public NodesTest {
 protected:
  VersionWriterTest() {
    trainer_.plan.set_changes(pb::PublishPlan::NONE);
    trainer_.plan.set_keep(pb::PublishPlan::LIVE);
    trainer_.plan.set_fingerprinting(pb::PublishPlan::WHEN_FETCHED);
  }

  std::optional<uint64_t> Recorded(uint64_t version, uint32_t index) {
    return trainer_.store.manifests().Fingerprint(version, model_.list().id(index));
  }
};

TEST_F(VersionWriterTest, ADeferredVersionIsCountedAsIfItWereReadAndFingerprintedOnlyAfterwards) {
  const Published deferred = trainer_.Publish(1);
  EXPECT_TRUE(deferred.deferred && !Recorded(1, 2));
  ASSERT_OK(
      VersionWriter(trainer_.store, trainer_.store.AttemptAt(1).value(), kTestMember, trainer_.rank.memory)
          .Complete(LongWait()));
  for (uint32_t i = 0; i < 4; ++i) EXPECT_TRUE(Recorded(1, i) == model_.Fingerprint(i, 1));

  trainer_.plan.set_fingerprinting(pb::PublishPlan::BEFORE_COMMIT);
  const Published read = trainer_.Publish(2);
  EXPECT_TRUE(!read.deferred && Recorded(2, 2) == model_.Fingerprint(2, 2));
  EXPECT_EQ(deferred.elements, read.elements);
  EXPECT_EQ(deferred.filled.wire_bytes(), read.filled.wire_bytes());
}

TEST_F(VersionWriterTest, AVersionThatTheNodeKeepsIsNeverDeferred) {
  trainer_.plan.set_keep(pb::PublishPlan::BUFFER);
  EXPECT_FALSE(trainer_.Publish(1).deferred);
  trainer_.Train(2);
  ReaderDouble reader(model_, 0, 1);
  ASSERT_OK(node_.Fetch(reader));
  EXPECT_EQ(reader.pieces, 4);
}

}  // namespace
}  // namespace weightsync::publish
