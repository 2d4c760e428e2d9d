#include "agent/server/configuration.h"

#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::server {
namespace {

absl::Status Merge(const pb::Configuration& present, pb::Configuration& next) {
  for (const auto& [name, sync] : present.syncs()) {
    if (next.syncs().contains(name) || std::ranges::find(next.remove(), name) != next.remove().end())
      continue;
    if (next.node() != present.node()) {
      return SpecError("sync ", Quoted(name), " knows the agent at ", next.node(), " as ", present.node(),
                       ". Use that address, or apply that sync too.");
    }
    (*next.mutable_syncs())[name] = sync;
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckSyncName(const std::string& name) {
  if (!name.empty() && name.size() <= kMaxSyncName) return absl::OkStatus();
  return SpecError("a sync's name must have 1 to ", kMaxSyncName, " bytes.");
}

absl::StatusOr<Resolved> Resolve(const pb::Configuration& present, const pb::Configuration& request) {
  if (request.generation() < present.generation()) {
    return SpecError("configuration ", request.generation(), " is older than the agent's, ",
                     present.generation(), ".");
  }
  if (request.node().empty()) return SpecError("a configuration needs the address of its node.");
  Resolved resolved{request};
  pb::Configuration& next = resolved.configuration;
  if (next.merge()) RETURN_IF_ERROR(Merge(present, next));
  next.clear_merge();
  next.clear_remove();

  for (auto& [name, sync] : *next.mutable_syncs()) {
    RETURN_IF_ERROR(CheckSyncName(name));
    if (sync.coordinator().empty()) return SpecError("sync ", Quoted(name), " needs a coordinator.");
    if (sync.highest_version() > kMaxVersion)
      return SpecError("version ", sync.highest_version(), " is impossible.");
    sync.clear_running_spec();
    absl::StatusOr<Spec> spec = ParseSpec(sync.spec());
    if (!spec.ok()) resolved.refusals[name] = std::string(spec.status().message());
    if (const auto last = present.syncs().find(name);
        !spec.ok() && last != present.syncs().end() && last->second.uid() == sync.uid()) {
      const std::string& text =
          last->second.running_spec().empty() ? last->second.spec() : last->second.running_spec();
      spec = ParseSpec(text);
      if (spec.ok()) sync.set_running_spec(text);
    }
    if (spec.ok()) resolved.specs[name] = *std::move(spec);
  }
  return resolved;
}

}  // namespace weightsync::server
