#include "agent/node/coordinator_client.h"

#include "tests/agent/model.h"

namespace weightsync::node {
namespace {

// A coordinator that admits everyone, and answers a call with its number as the version, after a stale
// answer.
class CoordinatorDouble final : public transport::Transport {
 public:
  std::unique_ptr<transport::Network> Join(const std::shared_ptr<transport::SyncContext>&,
                                           transport::Network::NcclNote) override {
    return nullptr;
  }
  absl::Status Attend(const std::string& address, Queue<pb::Event>& events,
                      const std::function<void(pb::Directive&&)>& handler, Interrupt& interrupt) override {
    const Interrupt::Watch watch(interrupt, [&](const absl::Status&) { events.Close(); });
    if (address == "down") return Unavailable("it is down.");
    while (const std::optional<pb::Event> event = events.Pop()) {
      const auto answer = [&](uint64_t sequence) {
        pb::Directive directive;
        directive.set_member(event->member());
        directive.set_sequence(sequence);
        directive.mutable_outcome()->set_version(sequence);
        if (event->has_status()) directive.mutable_overview();
        handler(std::move(directive));
      };
      if (event->has_join()) joins.Push(event->join());
      if (event->has_call()) answer(event->sequence() + 1);
      if (!event->has_hello() && !event->has_leave()) answer(event->sequence());
    }
    return interrupt.status();
  }

  Queue<pb::Join> joins;
};

class CoordinatorClientTest : public testing::Test {
 protected:
  CoordinatorClientTest() { EXPECT_TRUE(Join(1, LongWait().deadline).ok()); }

  absl::Status Join(uint64_t member, Time deadline) {
    return client_.Join(member, {}, deadline,
                        {[] { return false; }, [this](const absl::Status&) { ++superseded_; }});
  }
  pb::Join NextJoin() { return coordinator_.joins.Pop(LongWait().deadline).value_or(pb::Join()); }
  static pb::Directive Answer(PendingCall& call) {
    return call.directives.Pop(LongWait().deadline).value_or(pb::Directive());
  }

  int superseded_ = 0;
  CoordinatorDouble coordinator_;
  CoordinatorClient client_{
      coordinator_, "first", {[] { return pb::NodeHello(); }, [](const pb::Directive&) {}}};
};

TEST_F(CoordinatorClientTest, ACallOrAQuestionGetsItsOwnAnswerAndNoOther) {
  for (const uint64_t sequence : {1, 2})
    EXPECT_EQ(Answer(*client_.Call(1, {}, 0)).outcome().version(), sequence);
  pb::Event question;
  question.mutable_status();
  EXPECT_TRUE(Answer(*client_.Ask(question)).has_overview());
}

TEST_F(CoordinatorClientTest, AMoveFailsTheCallAndJoinsMembersAgainWithWhatTheyHold) {
  EXPECT_FALSE(NextJoin().resumed());
  const std::shared_ptr<PendingCall> call = client_.Call(1, {}, 0);
  Answer(*call);
  client_.SetHolds(1, 7);
  client_.SetAddress("second");
  const pb::Join again = NextJoin();
  EXPECT_TRUE(again.resumed() && again.holds() == 7 && again.seen() == 1);
  EXPECT_TRUE(Says(call->interrupt.status(), "it has moved to second"));
}

TEST_F(CoordinatorClientTest, AJoinSaysWhyTheCoordinatorCannotBeReached) {
  client_.SetAddress("down");
  ASSERT_TRUE(Eventually([&] { return Says(client_.DownSince(Clock::now()), "it is down"); }));
  EXPECT_TRUE(Says(Join(2, Clock::now()), "the coordinator cannot be reached: it is down."));
  EXPECT_FALSE(client_.UpSince(Clock::now()));
}

TEST_F(CoordinatorClientTest, AnEvictionOrAClosureFailsEveryLaterCall) {
  for (int i = 0; i < 2; ++i) client_.Evict(1, Superseded("another rank has joined."));
  EXPECT_EQ(superseded_, 1);
  EXPECT_TRUE(absl::IsAborted(client_.Call(1, {}, 0)->interrupt.status()));
  client_.Close(SpecError("the sync was deleted."));
  EXPECT_TRUE(Says(Join(2, LongWait().deadline), "deleted"));
  EXPECT_TRUE(Says(client_.Ask({})->interrupt.status(), "deleted"));
}

}  // namespace
}  // namespace weightsync::node
