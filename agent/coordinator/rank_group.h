#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/plan/trainer_plan.h"
#include "common/clock.h"
#include "peer.pb.h"

namespace weightsync::coordinator {

// One connection from a node to the coordinator. A node that reconnects gets a new one.
using ConnectionId = uint64_t;
// Must not block, nor call the coordinator.
using Post = std::function<void(ConnectionId, pb::Directive)>;

// "on 10.0.0.5:7410", or "in pod engine-0 on gpu-7".
std::string Whereabouts(const std::string& pod_name, const std::string& agent);

// A rank, as the coordinator knows it.
struct Member {
  uint64_t id;
  ConnectionId connection;
  std::string node;
  std::string pod;  // Its UID.
  std::string pod_name;
  uint64_t token;
  uint64_t admission;  // Counts the coordinator's, from 1.
  uint32_t rank;
  std::shared_ptr<const Layout> layout;

  // The call that it is in.
  std::optional<pb::Call> call;
  uint64_t sequence = 0;
  Time called_at;
  // Its answer to the group's present work.
  std::optional<pb::Done> done;

  // Members that have made a call together share a number above zero.
  uint64_t cohort = 0;
  // Its count of publishes when the ranks last agreed on the count.
  uint64_t publishes_agreed = 0;
  uint64_t publishes = 0;
  // The newest version that it had been told of when it joined.
  uint64_t seen = 0;
  // See pb::Join::holds.
  uint64_t holds = 0;
  // From its offload until its next update has succeeded.
  bool offloaded = false;
  bool has_offloaded = false;
  // It has had an update in this layout, so its node subscribes to the changes to its pieces.
  bool following = false;
  // While it is offloaded, the version that its node's host copy has reached, or zero.
  uint64_t secured = 0;
  // Identifies the plan that it has been sent.
  uint64_t plan_sent = 0;
};

pb::Outcome Failed(const absl::Status& cause);

// The ranks of the trainer or of one replica, which make their `joint` calls together.
class RankGroup {
 public:
  RankGroup(std::string name, pb::Call::Kind joint, const Post& post)
      : name_(std::move(name)), joint_(joint), post_(post) {}

  // "the trainer", or "replica "group/name"".
  const std::string& name() const { return name_; }
  std::map<uint32_t, Member>& members() { return members_; }
  const std::map<uint32_t, Member>& members() const { return members_; }
  uint32_t world_size() const { return world_size_; }
  bool complete() const { return !members_.empty() && members_.size() == world_size_; }

  template <typename Test>
  bool AllOf(const Test& test) const {
    return std::ranges::all_of(members_, test, &Entry::second);
  }
  template <typename Test>
  bool AnyOf(const Test& test) const {
    return std::ranges::any_of(members_, test, &Entry::second);
  }

  // The members that must go for this rank to join.
  std::vector<const Member*> Rivals(uint32_t rank, uint32_t world_size) const;
  void Add(Member member, uint32_t world_size);
  // Fails the joint calls that were counting on the member.
  void Remove(uint32_t rank, const absl::Status& cause);

  plan::Layouts layouts() const;
  uint64_t layout_hash() const;
  // By rank, that part of each member's Done, or an empty one.
  template <typename Part>
  std::vector<const Part*> answers(const Part& (pb::Done::*part)() const) const {
    std::vector<const Part*> parts;
    parts.reserve(members_.size());
    for (const auto& [rank, member] : members_)
      parts.push_back(member.done ? &(*member.done.*part)() : &Part::default_instance());
    return parts;
  }

  bool InJointCall(const Member& member) const { return member.call && member.call->kind() == joint_; }
  // When the first of the present joint calls was made.
  std::optional<Time> first_call() const;
  bool all_called() const { return complete() && AllOf(std::bind_front(&RankGroup::InJointCall, this)); }
  bool all_done() const {
    return AllOf([](const Member& member) { return member.done.has_value(); });
  }
  // Which ranks have not joined, called or finished, as a clause.
  std::string Awaited(const char* call) const;
  std::string Absent() const;
  std::string Unfinished(const char* how = " did not finish") const;
  // Why the last joint call failed, if it did.
  const std::string& failure() const { return failure_; }

  // Whether every rank is in the joint `call`. If so, those calls now belong together. If not, they fail
  // after the timeout.
  bool Gather(const char* call, Duration timeout, Time now);
  bool Late(Duration timeout, Time now) const { return now >= first_call().value_or(now) + timeout; }
  // Gives the member new work.
  void Tell(Member& member, pb::Directive directive) const;
  // The same for every member, of work that has no arguments.
  void TellAll(pb::Empty* (pb::Directive::*work)());
  // Ends the member's call.
  void Answer(Member& member, const pb::Outcome& outcome);
  void AnswerAll(const pb::Outcome& outcome);
  void FailAll(const absl::Status& cause) { AnswerAll(Failed(cause)); }

 private:
  using Entry = std::pair<const uint32_t, Member>;

  std::string name_;
  pb::Call::Kind joint_;
  const Post& post_;
  uint32_t world_size_ = 0;
  uint64_t cohorts_ = 0;
  std::string failure_;
  std::map<uint32_t, Member> members_;
};

}  // namespace weightsync::coordinator
