#include "agent/coordinator/status_requests.h"

#include "tests/agent/coordinator/group_double.h"

namespace weightsync::coordinator {
namespace {

class StatusRequestsTest : public testing::Test {
 protected:
  static constexpr uint64_t kSequence = 9;

  StatusRequestsTest() {
    pb::Roster roster;
    roster.set_repairs(3);
    requests_.Open(1, kSequence, {{1, "node1"}, {2, "node2"}}, roster, {}, Time());
    EXPECT_THAT(post_.TakeConnections(), testing::ElementsAre(1, 2));
  }

  void Answer(ConnectionId connection, uint64_t sequence = kSequence) {
    pb::Event event;
    event.set_sequence(sequence);
    event.mutable_state();
    requests_.Note(connection, event, Time());
  }

  PostDouble post_;
  StatusRequests requests_{post_.post};
};

TEST_F(StatusRequestsTest, AnswersOnceEveryNodeHasAnsweredThatQuestion) {
  Answer(1);
  Answer(1);
  Answer(2, kSequence + 1);
  EXPECT_TRUE(post_.sent.empty());
  Answer(2);
  ASSERT_EQ(post_.sent.size(), 1);
  const auto& [asker, answer] = post_.sent[0];
  EXPECT_EQ(asker, 1);
  ASSERT_EQ(answer.overview().nodes_size(), 2);
  EXPECT_EQ(answer.overview().nodes(0).syncs().at("").roster().repairs(), 3);
}

TEST_F(StatusRequestsTest, NamesANodeThatIsSilent) {
  Answer(1);
  requests_.Advance(Time() + StatusRequests::kPatience);
  ASSERT_EQ(post_.sent.size(), 1);
  EXPECT_THAT(post_.sent[0].second.overview().failures(), testing::ElementsAre(testing::HasSubstr("node2")));
}

}  // namespace
}  // namespace weightsync::coordinator
