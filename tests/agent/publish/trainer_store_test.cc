#include "agent/publish/trainer_store.h"

#include "tests/agent/nodes.h"

namespace weightsync::publish {
namespace {

class TrainerStoreTest : public NodesTest {
 protected:
  void Deliver(pb::Retain::Delivery delivery) {
    trainer_.retain.set_delivery(delivery);
    store_.Retain(trainer_.retain);
  }
  // Whether a required grant can have the memory of the blocks.
  bool Yields() {
    trainer_.ledger.SetLimit("sync", trainer_.ledger.Held("sync"));
    return trainer_.account.Acquire(Tag::kWindow, "a rank", model_.list().bytes()).ok();
  }

  TrainerStore& store_ = trainer_.store;
};

TEST_F(TrainerStoreTest, ABufferedVersionStaysUntilItIsDelivered) {
  trainer_.plan.set_keep(pb::PublishPlan::BUFFER);
  trainer_.Publish(1);
  EXPECT_FALSE(Yields());
  Deliver(pb::Retain::WANTED);
  EXPECT_EQ(trainer_.ledger.Held("sync", Tag::kStaging), model_.list().bytes());
  Deliver(pb::Retain::DELIVERED);
  EXPECT_EQ(trainer_.ledger.Held("sync", Tag::kStaging), 0);
}

TEST_F(TrainerStoreTest, ADeliveredSnapshotYieldsUnlessAnEngineReliesOnIt) {
  trainer_.Publish(1);
  Deliver(pb::Retain::DELIVERED);
  store_.SetEngineUse(TrainerStore::EngineUse::kReliedOn);
  EXPECT_FALSE(Yields());
  store_.SetEngineUse(TrainerStore::EngineUse::kWanted);
  EXPECT_TRUE(Yields());
  EXPECT_EQ(trainer_.Publish(2).filled.diffed(), 0);
}

TEST_F(TrainerStoreTest, AVersionMayBeWrittenOnlyUntilItIsClosed) {
  trainer_.Open(1);
  ASSERT_OK(store_.CheckOpen(1));
  trainer_.retain.set_closed(1);
  store_.Retain(trainer_.retain);
  EXPECT_TRUE(Says(store_.CheckOpen(1), "version 1 was aborted"));
  trainer_.Open(2);
  EXPECT_FALSE(store_.AttemptAt(1).ok());
}

TEST_F(TrainerStoreTest, ItHoldsNothingOnceTheTrainerHasMovedAndNoReplicaLags) {
  for (const uint64_t version : {1, 2}) trainer_.Publish(version);
  trainer_.retain.set_floor(2);
  trainer_.Commit(3);
  EXPECT_TRUE(store_.needed());
  trainer_.retain.set_floor(3);
  trainer_.Commit(3);
  EXPECT_FALSE(store_.needed());
  EXPECT_EQ(trainer_.ledger.Held("sync"), trainer_.ledger.Held("sync", Tag::kWindow));
}

TEST_F(TrainerStoreTest, AnEngineFillsOnlyWhatNoPublishHas) {
  trainer_.plan.set_keep(pb::PublishPlan::UNNEEDED);
  trainer_.Publish(1);
  const Piece piece = model_.list()[0];
  TestModel::Values values = model_.At(0, 1);
  store_.SetEngineUse(TrainerStore::EngineUse::kWanted);
  ASSERT_OK(store_.ReserveForEngines(Need::kRequired));
  EXPECT_FALSE(store_.Holds(piece, model_.Fingerprint(0, 1), 1));
  store_.Adopt(piece, TestModel::ViewOf(values).AsConst(), 1);
  EXPECT_TRUE(store_.Holds(piece, model_.Fingerprint(0, 1), 1));
  trainer_.Publish(2);
  store_.Adopt(piece, TestModel::ViewOf(values).AsConst(), 1);
  EXPECT_TRUE(store_.Holds(piece, model_.Fingerprint(0, 2), 2));
}

}  // namespace
}  // namespace weightsync::publish
