#include "agent/server/roles.h"

#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync {
namespace {

constexpr std::chrono::seconds kOperatorLag(4);

std::string PodName(const PodIdentity& pod) { return absl::StrCat("pod ", pod.name_space, "/", pod.name); }

std::string Described(const pb::PodRoles& roles) {
  std::vector<std::string> names;
  if (roles.trainer()) names.emplace_back("the trainer");
  for (const std::string& group : roles.groups()) names.push_back("group " + Quoted(group));
  return Listed(names);
}

}  // namespace

void Roles::Set(const pb::Configuration& configuration) {
  absl::MutexLock lock(&mutex_);
  configuration_ = configuration;
  for (const std::weak_ptr<Claim>& held : claims_) {
    const std::shared_ptr<Claim> claim = held.lock();
    if (const absl::Status status = claim ? Check(*claim) : absl::OkStatus(); !status.ok())
      claim->revoked.Raise(status);
  }
}

absl::StatusOr<std::shared_ptr<Claim>> Roles::Take(const PodIdentity& pod, pb::Join& join) {
  if (!join.sync().starts_with(pod.name_space + "/")) {
    return SpecError(PodName(pod), " may not join ", Quoted(Clipped(join.sync(), kMaxSyncName)),
                     ": a WeightSync admits only pods of its own namespace.");
  }
  std::shared_ptr<Claim> claim(new Claim{pod, join.sync(), join.role() == pb::Join::TRAINER, join.group()});

  absl::MutexLock lock(&mutex_);
  AwaitUntil(mutex_, Clock::now() + kOperatorLag,
             [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return Check(*claim).ok(); });
  if (const pb::PodRoles* roles = Find(*claim); roles && !claim->trainer && claim->group.empty())
    claim->group = roles->groups_size() == 1 ? roles->groups(0) : roles->groups().empty() ? "" : "default";
  RETURN_IF_ERROR(Check(*claim));
  join.set_group(claim->group);
  join.set_pod(pod.uid);
  claims_.remove_if([](const std::weak_ptr<Claim>& held) { return held.expired(); });
  claims_.push_back(claim);
  return claim;
}

absl::Status Roles::CheckAny(const PodIdentity& pod, const std::string& sync) {
  const Claim claim{pod, sync};
  absl::MutexLock lock(&mutex_);
  return Find(claim) != nullptr ? absl::OkStatus() : Check(claim);
}

const pb::PodRoles* Roles::Find(const Claim& claim) const {
  const auto sync = configuration_.syncs().find(claim.sync);
  if (sync == configuration_.syncs().end()) return nullptr;
  const auto found = sync->second.pods().find(claim.pod.uid);
  return found == sync->second.pods().end() ? nullptr : &found->second;
}

absl::Status Roles::Check(const Claim& claim) const {
  const std::string name = Quoted(Clipped(claim.sync, kMaxSyncName));
  if (const pb::PodRoles* roles = Find(claim)) {
    const auto fits = [&](const std::string& group) { return claim.group.empty() || group == claim.group; };
    if (claim.trainer ? roles->trainer() : std::ranges::any_of(roles->groups(), fits))
      return absl::OkStatus();
    return SpecError(PodName(claim.pod), " may not join ", name, " as ",
                     claim.trainer         ? "the trainer"
                     : claim.group.empty() ? "a replica"
                                           : "group " + Quoted(Clipped(claim.group, kMaxName)),
                     ": the selectors match it only for ", Described(*roles), ".");
  }
  if (configuration_.node().empty())
    return Unavailable("the agent has not been configured yet. Is the WeightSync operator running?");

  std::vector<std::string> others;
  for (const auto& [other, sync] : configuration_.syncs()) {
    if (sync.pods().contains(claim.pod.uid)) others.push_back(Quoted(other));
  }
  std::ranges::sort(others);
  // An agent hears only of the resources that concern its node, so it cannot tell these apart.
  return SpecError(
      PodName(claim.pod), " may not join ", name,
      ": its namespace has no such WeightSync, or no selector of it matches the pod, or the ",
      "operator is down and has not said so.",
      others.empty() ? "" : " It may join " + Listed(others) + "; set WEIGHTSYNC_SYNC or sync=.");
}

}  // namespace weightsync
