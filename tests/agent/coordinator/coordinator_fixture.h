#pragma once

#include <gmock/gmock.h>

#include "agent/coordinator/roster.h"
#include "tests/agent/layouts.h"

namespace weightsync::coordinator {

// A coordinator on a fake clock. Each connection is its own node.
class CoordinatorFixture : public testing::Test {
 protected:
  struct Place {
    ConnectionId connection;
    std::string replica;  // Empty for the trainer.
    uint32_t rank = 0;
    uint32_t world_size = 1;
  };

  static pb::NodeHello HelloOf(ConnectionId connection) {
    pb::NodeHello hello;
    hello.set_node("node" + std::to_string(connection));
    return hello;
  }

  void Attach(ConnectionId connection, uint64_t highest = 0) {
    pb::NodeHello hello = HelloOf(connection);
    hello.set_highest_version(highest);
    coordinator_->Attach(connection, hello, now_);
  }

  // Nothing of the last one is left.
  void Restart() {
    last_.clear();
    retains_.clear();
    records_.clear();
    plans_.clear();
    coordinator_ = std::make_unique<Coordinator>(Spec(), ++incarnation_, post_);
  }

  void Send(uint64_t member, pb::Event event) {
    event.set_member(member);
    event.set_sequence(sequences_[member]);
    coordinator_->Handle(connections_[member], event, now_);
  }

  // It answers a challenge at once.
  void Join(uint64_t member, const Place& place, const pb::Join& join = {}) {
    SendJoin(member, place, join);
    if (last_[member].has_challenge()) SendJoin(member, place, join, last_[member].challenge().admissions());
  }

  void SendJoin(uint64_t member, const Place& place, pb::Join join = {}, uint64_t outlived = 0) {
    connections_[member] = place.connection;
    join.set_role(place.replica.empty() ? pb::Join::TRAINER : pb::Join::ENGINE);
    join.set_rank(place.rank);
    join.set_world_size(place.world_size);
    join.set_group("default");
    join.set_replica(place.replica);
    join.set_token(member);
    const int64_t share = 4 / place.world_size;
    *join.mutable_layout() = LayoutMessage({{"w", {4}, {{share * place.rank}, {share}}}});
    pb::Event event;
    *event.mutable_join() = std::move(join);
    event.set_outlived(outlived);
    Send(member, event);
  }

  void Call(std::initializer_list<uint64_t> members, pb::Call::Kind kind) {
    for (uint64_t member : members) {
      pb::Event event;
      event.set_plan_key(plans_[member]);
      event.mutable_call()->set_kind(kind);
      event.mutable_call()->set_publishes(++sequences_[member]);
      last_.erase(member);
      Send(member, event);
    }
  }

  void Done(std::initializer_list<uint64_t> members, const pb::Done& done = {}) {
    pb::Event event;
    *event.mutable_done() = done;
    for (uint64_t member : members) Send(member, event);
  }

  // The answer of an engine rank that found no source for a piece.
  static pb::Done Missing(const std::string& piece) {
    pb::Done done;
    done.mutable_applied()->mutable_missing()->set_what(piece);
    return done;
  }

  // Members 1 and 2 are the trainer.
  void Publish() {
    Call({1, 2}, pb::Call::PUBLISH);
    Done({1, 2});
  }

  uint64_t committed() const { return coordinator_->sync().committed(); }
  pb::Roster Observe() const { return Roster().Observe(*coordinator_, now_, Time()); }
  std::string FailureOf(uint64_t member) { return last_[member].outcome().failure().message(); }

  Time now_;
  std::map<uint64_t, ConnectionId> connections_;
  std::map<uint64_t, uint64_t> sequences_;
  std::map<uint64_t, uint64_t> plans_;
  std::map<uint64_t, pb::Directive> last_;  // By member; the nodes' are under 0.
  std::map<ConnectionId, pb::Retain> retains_;
  std::map<ConnectionId, pb::CommitRecord> records_;
  pb::CheckAnswer checked_;
  const Post post_ = [this](ConnectionId connection, const pb::Directive& directive) {
    last_[directive.member()] = directive;
    if (directive.has_retain()) retains_[connection] = directive.retain();
    if (directive.has_committed()) records_[connection] = directive.committed();
    if (directive.has_checked()) checked_ = directive.checked();
  };
  uint64_t incarnation_ = 1;
  std::unique_ptr<Coordinator> coordinator_ = std::make_unique<Coordinator>(Spec(), incarnation_, post_);
};

}  // namespace weightsync::coordinator
