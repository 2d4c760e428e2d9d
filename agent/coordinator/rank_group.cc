#include "agent/coordinator/rank_group.h"

#include "absl/strings/str_join.h"
#include "agent/plan/piece.h"
#include "common/endpoint.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::coordinator {
namespace {

std::string Ranks(const std::vector<std::string>& ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") + Listed(ranks);
}

std::string Located(const Member& member) {
  return absl::StrCat(member.rank, " (", Whereabouts(member.pod_name, member.node), ")");
}

}  // namespace

std::string Whereabouts(const std::string& pod_name, const std::string& agent) {
  return absl::StrCat(pod_name.empty() ? "" : "in pod " + pod_name + " ", "on ", NodeOf(agent));
}

pb::Outcome Failed(const absl::Status& cause) {
  pb::Outcome outcome;
  *outcome.mutable_failure() = ToFailure(cause);
  return outcome;
}

std::vector<const Member*> RankGroup::Rivals(uint32_t rank, uint32_t world_size) const {
  std::vector<const Member*> rivals;
  for (const auto& [its_rank, member] : members_) {
    if (its_rank == rank || world_size != world_size_) rivals.push_back(&member);
  }
  return rivals;
}

void RankGroup::Add(Member member, uint32_t world_size) {
  if (members_.empty()) failure_.clear();
  world_size_ = world_size;
  members_.emplace(member.rank, std::move(member));
}

void RankGroup::Remove(uint32_t rank, const absl::Status& cause) {
  const uint64_t cohort = members_.at(rank).cohort;
  members_.erase(rank);
  // A restarted group's new ranks may already be waiting here. They never counted on this one.
  for (auto& [its_rank, member] : members_) {
    if (InJointCall(member) && cohort != 0 && member.cohort == cohort) Answer(member, Failed(cause));
  }
}

plan::Layouts RankGroup::layouts() const {
  plan::Layouts layouts;
  for (const auto& [rank, member] : members_) layouts.push_back(member.layout);
  return layouts;
}

uint64_t RankGroup::layout_hash() const {
  uint64_t hash = 0;
  for (const auto& [rank, member] : members_) hash = plan::Fold(hash, member.layout->hash);
  return hash;
}

std::optional<Time> RankGroup::first_call() const {
  std::optional<Time> first;
  for (const auto& [rank, member] : members_) {
    if (InJointCall(member)) first = std::min(first.value_or(Time::max()), member.called_at);
  }
  return first;
}

std::string RankGroup::Awaited(const char* call) const {
  if (members_.empty()) return absl::StrCat("no rank of ", name_, " has joined");
  std::vector<std::string> idle;
  for (const auto& [rank, member] : members_) {
    if (!InJointCall(member)) idle.push_back(Located(member));
  }
  std::vector<std::string> clauses;
  if (!complete()) clauses.push_back(Absent());
  if (!idle.empty()) clauses.push_back(absl::StrCat(Ranks(idle), " of ", name_, " did not call ", call));
  if (clauses.empty()) return absl::StrCat(name_, " is still inside ", call);
  return absl::StrJoin(clauses, ", and ");
}

std::string RankGroup::Absent() const {
  std::vector<std::string> absent;
  for (uint32_t rank = 0; rank < world_size_; ++rank) {
    if (!members_.contains(rank)) absent.push_back(absl::StrCat(rank));
  }
  return absent.empty() ? "" : absl::StrCat(Ranks(absent), " of ", name_, " did not join");
}

std::string RankGroup::Unfinished(const char* how) const {
  std::vector<std::string> ranks;
  for (const auto& [rank, member] : members_) {
    if (!member.done) ranks.push_back(Located(member));
  }
  return absl::StrCat(Ranks(ranks), " of ", name_, how);
}

bool RankGroup::Gather(const char* call, Duration timeout, Time now) {
  if (!all_called()) {
    if (Late(timeout, now)) FailAll(Timeout(Awaited(call), " within ", ToString(timeout), "."));
    return false;
  }
  ++cohorts_;
  for (auto& [rank, member] : members_) member.cohort = cohorts_;
  return true;
}

void RankGroup::Tell(Member& member, pb::Directive directive) const {
  member.done.reset();
  directive.set_member(member.id);
  directive.set_sequence(member.sequence);
  post_(member.connection, std::move(directive));
}

void RankGroup::TellAll(pb::Empty* (pb::Directive::*work)()) {
  pb::Directive directive;
  (directive.*work)();
  for (auto& [rank, member] : members_) Tell(member, directive);
}

void RankGroup::Answer(Member& member, const pb::Outcome& outcome) {
  if (InJointCall(member)) failure_ = outcome.failure().message();
  pb::Directive directive;
  *directive.mutable_outcome() = outcome;
  Tell(member, std::move(directive));
  member.call.reset();
}

void RankGroup::AnswerAll(const pb::Outcome& outcome) {
  for (auto& [rank, member] : members_) {
    if (InJointCall(member)) Answer(member, outcome);
  }
}

}  // namespace weightsync::coordinator
