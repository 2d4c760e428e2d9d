#include "agent/checker/loader_reach.h"

#include <algorithm>

namespace weightsync {
namespace {

// A discovered layout marks the engine's own names, so that they cannot collide with canonical ones.
std::string_view NameInEngine(const Shard& shard) {
  constexpr std::string_view kMark = "engine.";
  return std::string_view(shard.name).substr(shard.name.starts_with(kMark) ? kMark.size() : 0);
}

// The parent of a tensor's module, with its dot: "layers.0.attn." for "layers.0.attn.qkv_proj.weight".
std::string_view ScopeOf(std::string_view name) {
  const std::string_view module = name.substr(0, name.rfind('.'));
  return module.substr(0, module.rfind('.') + 1);
}

bool AnyWithin(const std::set<std::string_view>& names, std::string_view scope) {
  const auto next = names.lower_bound(scope);
  return next != names.end() && next->starts_with(scope);
}

}  // namespace

LoaderReach::LoaderReach(std::span<const Shard> own, std::span<const Shard> given,
                         const std::vector<std::string>& exclude)
    : exclude_(exclude) {
  for (const Shard& shard : given) given_.insert(shard.name);
  bool wants = false;
  for (const Shard& shard : own) {
    if (!shard.Is(pb::Shard::WANTED)) continue;
    wants = true;
    if (MatchesAny(exclude, shard.name) || (!given.empty() && !given_.contains(shard.name))) {
      denied_.insert(shard.name);
    } else {
      given_.insert(shard.name);
    }
  }
  unnamed_denied_ = !wants && !exclude.empty();
  fused_ = given_;
  for (const Shard& shard : own) {
    if (!shard.Is(pb::Shard::WANTED)) fused_.erase(NameInEngine(shard));
  }
}

bool LoaderReach::Rewrites(const Shard& shard) const {
  const std::string_view name = NameInEngine(shard);
  if (MatchesAny(exclude_, std::string(name))) return false;
  if (given_.contains(shard.name) || given_.contains(name)) return true;
  const std::string_view scope = ScopeOf(name);
  return !unnamed_denied_ && !scope.empty() && AnyWithin(fused_, scope) && !AnyWithin(denied_, scope);
}

}  // namespace weightsync
