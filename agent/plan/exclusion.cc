#include "agent/plan/exclusion.h"

namespace weightsync::plan {

Exclusion::Exclusion(const std::vector<std::string>& globs, const Layouts& layouts) : globs_(&globs) {
  if (globs.empty()) return;
  for (const auto& layout : layouts) {
    for (const Shard& shard : layout->shards) {
      if (shard.relations().family == 0 || shard.alternate()) continue;
      const Excluded own = Of(shard);
      Excluded& family = families_.try_emplace(shard.relations().family, own).first->second;
      if (family != own) family = Excluded::kPartly;
    }
  }
}

Excluded Exclusion::Of(const Shard& shard) const {
  if (!shard.alternate()) return MatchesAny(*globs_, shard.name) ? Excluded::kWholly : Excluded::kNo;
  const auto family = families_.find(shard.relations().family);
  return family == families_.end() ? Excluded::kNo : family->second;
}

}  // namespace weightsync::plan
