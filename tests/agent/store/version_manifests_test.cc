#include "agent/store/version_manifests.h"

#include "tests/agent/model.h"

namespace weightsync::store {
namespace {

class VersionManifestsTest : public testing::Test {
 protected:
  void Open(uint64_t version) {
    using Numbers = VersionManifests::Numbers;
    manifests_.Open(version, kTestIncarnation, std::make_shared<Numbers>(Numbers{{Id(0), 0}, {Id(1), 1}}));
  }
  void Record(uint64_t version, const ManifestEntry& entry) { manifests_.Record(version, {&entry, 1}); }
  void Commit(uint64_t version) {
    retain_.set_committed(version);
    retain_.set_closed(version);
    manifests_.Retain(retain_);
  }
  uint64_t Id(uint32_t index) const { return model_.list().id(index); }

  const TestModel model_{2};
  pb::Retain retain_;
  VersionManifests manifests_;
};

TEST_F(VersionManifestsTest, DescribesOnlyAWholeCommittedVersionByEachPiecesFirstEntry) {
  Open(1);
  for (const uint32_t i : {0, 1}) Record(1, {Id(i), model_.Fingerprint(i, 1), {}, /*changed=*/i == 1});
  Record(1, {Id(0), 123, {}, /*changed=*/true});
  EXPECT_FALSE(manifests_.Of(model_.list(), 1));
  Commit(1);
  EXPECT_EQ(manifests_.Of(model_.list(), 1).value_or(pb::Manifest()).SerializeAsString(),
            model_.Manifest(1)->SerializeAsString());
  ChangeLog::Cursor cursor{1};
  EXPECT_TRUE(manifests_.changes().Read(cursor, Clock::now()).value_or(ChangeLog::News()).pieces ==
              std::vector{Id(1)});
  Open(2);
  Record(2, {Id(0), 123});
  Commit(2);
  EXPECT_FALSE(manifests_.Of(model_.list(), 2));
}

TEST_F(VersionManifestsTest, AStuckReplicaPinsOneVersionAndNotThoseAfterIt) {
  retain_.add_pinned(2);
  for (uint64_t version = 1; version <= 10; ++version) {
    Open(version);
    Record(version, {Id(0), version, version - 1, /*changed=*/true, /*dense=*/true});
    Commit(version);
  }
  EXPECT_EQ(manifests_.Incarnations().size(), 2);
  EXPECT_TRUE(manifests_.Fingerprint(2, Id(0)) == 2);
  EXPECT_TRUE(manifests_.DenseFrom(10, Id(0)) == 9);
  EXPECT_TRUE(manifests_.ChangedDensely(Id(0), 8));
  EXPECT_FALSE(manifests_.ChangedDensely(Id(0), 1));
}

}  // namespace
}  // namespace weightsync::store
