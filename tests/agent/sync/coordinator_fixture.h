#pragma once

#include <gmock/gmock.h>

#include "agent/sync/coordinator/coordinator.h"
#include "tests/agent/layouts.h"

namespace weightsync {

// A coordinator on a fake clock. Each link is its own node.
class CoordinatorFixture : public testing::Test {
 protected:
  struct Place {
    LinkId link;
    std::string replica;  // Empty for the trainer.
    uint32_t rank = 0;
    uint32_t world_size = 1;
  };

  static pb::NodeHello HelloOf(LinkId link) {
    pb::NodeHello hello;
    hello.set_node("node" + std::to_string(link));
    return hello;
  }

  void Attach(LinkId link, uint64_t highest = 0) {
    pb::NodeHello hello = HelloOf(link);
    hello.set_highest_version(highest);
    coordinator_->Attach(link, hello, now_);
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
    coordinator_->Handle(links_[member], event, now_);
  }

  // It answers a challenge at once.
  void Join(uint64_t member, const Place& place, const pb::Join& join = {}) {
    SendJoin(member, place, join);
    if (last_[member].has_challenge()) SendJoin(member, place, join, last_[member].challenge().admissions());
  }

  void SendJoin(uint64_t member, const Place& place, pb::Join join = {}, uint64_t outlived = 0) {
    links_[member] = place.link;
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

  void Done(std::initializer_list<uint64_t> members, const std::string& missing = "") {
    pb::Event event;
    event.mutable_done()->set_missing(missing);
    for (uint64_t member : members) Send(member, event);
  }

  // Members 1 and 2 are the trainer.
  void Publish() {
    Call({1, 2}, pb::Call::PUBLISH);
    Done({1, 2});
  }

  std::string FailureOf(uint64_t member) { return last_[member].outcome().failure().message(); }

  Time now_;
  std::map<uint64_t, LinkId> links_;
  std::map<uint64_t, uint64_t> sequences_;
  std::map<uint64_t, uint64_t> plans_;
  std::map<uint64_t, pb::Directive> last_;  // By member; the nodes' are under 0.
  std::map<LinkId, pb::Retain> retains_;
  std::map<LinkId, pb::CommitRecord> records_;
  const Post post_ = [this](LinkId link, const pb::Directive& directive) {
    last_[directive.member()] = directive;
    if (directive.has_retain()) retains_[link] = directive.retain();
    if (directive.has_committed()) records_[link] = directive.committed();
  };
  uint64_t incarnation_ = 1;
  std::unique_ptr<Coordinator> coordinator_ = std::make_unique<Coordinator>(Spec(), incarnation_, post_);
};

}  // namespace weightsync
