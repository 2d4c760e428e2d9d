#include "agent/server/roles.h"

#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::server {
namespace {

constexpr std::chrono::seconds kOperatorLag(4);

std::string PodName(const PodIdentity& pod) { return absl::StrCat("pod ", pod.name_space, "/", pod.name); }

std::string Described(const pb::PodRoles& roles) {
  std::vector<std::string> names;
  if (roles.trainer()) names.emplace_back("the trainer");
  for (const std::string& group : roles.groups()) names.push_back("group " + Quoted(group));
  return Listed(names);
}

std::vector<std::string> SyncsOf(const PodIdentity& pod, const pb::Configuration& configuration) {
  std::vector<std::string> names;
  for (const auto& [name, sync] : configuration.syncs()) {
    if (sync.pods().contains(pod.uid)) names.push_back(name);
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace

void Roles::Set(const pb::Configuration& configuration) {
  absl::MutexLock lock(&mutex_);
  configuration_ = configuration;
  for (const std::weak_ptr<RoleGrant>& held : grants_) {
    const std::shared_ptr<RoleGrant> grant = held.lock();
    if (const absl::Status status = grant ? Check(*grant) : absl::OkStatus(); !status.ok())
      grant->revoked.Raise(status);
  }
}

absl::StatusOr<std::shared_ptr<RoleGrant>> Roles::Take(const PodIdentity& pod, pb::Join& join) {
  if (!join.sync().starts_with(pod.name_space + "/")) {
    return SpecError(PodName(pod), " may not join ", Quoted(Clipped(join.sync(), kMaxSyncName)),
                     ": a WeightSync admits only pods of its own namespace.");
  }
  std::shared_ptr<RoleGrant> grant(
      new RoleGrant{pod, join.sync(), join.role() == pb::Join::TRAINER, join.group()});

  absl::MutexLock lock(&mutex_);
  AwaitUntil(mutex_, Clock::now() + kOperatorLag,
             [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return Check(*grant).ok(); });
  if (const pb::PodRoles* roles = Find(*grant); roles && !grant->trainer && grant->group.empty())
    grant->group = roles->groups_size() == 1 ? roles->groups(0) : roles->groups().empty() ? "" : "default";
  RETURN_IF_ERROR(Check(*grant));
  join.set_group(grant->group);
  join.set_pod(pod.uid);
  join.set_pod_name(pod.name);
  grants_.remove_if([](const std::weak_ptr<RoleGrant>& held) { return held.expired(); });
  grants_.push_back(grant);
  return grant;
}

absl::Status Roles::CheckAny(const PodIdentity& pod, const std::string& sync) {
  const RoleGrant grant{pod, sync};
  absl::MutexLock lock(&mutex_);
  return Find(grant) != nullptr ? absl::OkStatus() : Check(grant);
}

std::vector<std::string> Roles::Selecting(const PodIdentity& pod) {
  absl::MutexLock lock(&mutex_);
  return SyncsOf(pod, configuration_);
}

const pb::PodRoles* Roles::Find(const RoleGrant& grant) const {
  const auto sync = configuration_.syncs().find(grant.sync);
  if (sync == configuration_.syncs().end()) return nullptr;
  const auto found = sync->second.pods().find(grant.pod.uid);
  return found == sync->second.pods().end() ? nullptr : &found->second;
}

absl::Status Roles::Check(const RoleGrant& grant) const {
  const std::string name = Quoted(Clipped(grant.sync, kMaxSyncName));
  if (const pb::PodRoles* roles = Find(grant)) {
    const auto fits = [&](const std::string& group) { return grant.group.empty() || group == grant.group; };
    if (grant.trainer ? roles->trainer() : std::ranges::any_of(roles->groups(), fits))
      return absl::OkStatus();
    return SpecError(PodName(grant.pod), " may not join ", name, " as ",
                     grant.trainer         ? "the trainer"
                     : grant.group.empty() ? "a replica"
                                           : "group " + Quoted(Clipped(grant.group, kMaxName)),
                     ": the selectors match it only for ", Described(*roles), ".");
  }
  if (configuration_.node().empty())
    return Unavailable("the agent has not been configured yet. Is the WeightSync operator running?");

  std::vector<std::string> others = SyncsOf(grant.pod, configuration_);
  std::ranges::transform(others, others.begin(), Quoted);
  // An agent hears only of the resources that concern its node, so it cannot tell these apart.
  return SpecError(PodName(grant.pod), " may not join ", name,
                   ": its namespace has no such WeightSync, or no selector of it matches the pod, or the ",
                   "operator is down and has not said so.",
                   others.empty()
                       ? ""
                       : " It may join " + Listed(others) +
                             ". Name that in the label weightsync.io/sync, WEIGHTSYNC_SYNC or sync=.");
}

}  // namespace weightsync::server
