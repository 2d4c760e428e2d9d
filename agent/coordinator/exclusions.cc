#include "agent/coordinator/exclusions.h"

#include "absl/container/flat_hash_set.h"

namespace weightsync::coordinator {

const std::vector<pb::Matches>& Exclusions::Match(const std::vector<std::string>& globs,
                                                  const std::vector<const RankGroup*>& groups) {
  constexpr int kExamples = 3;
  std::map<uint64_t, const RankGroup*> distinct;
  for (const RankGroup* ranks : groups) {
    if (!globs.empty() && ranks->complete()) distinct.emplace(ranks->layout_hash(), ranks);
  }
  std::vector<uint64_t> layouts;
  layouts.reserve(distinct.size());
  for (const auto& [hash, ranks] : distinct) layouts.push_back(hash);
  if (globs == globs_ && (layouts.empty() || layouts == layouts_)) return matches_;
  globs_ = globs;
  layouts_ = std::move(layouts);
  matches_.assign(globs.size(), {});
  for (pb::Matches& matches : matches_) matches.set_known(!distinct.empty());

  absl::flat_hash_set<absl::string_view> names;
  const auto count = [&](const Shard& shard) {
    for (size_t i = 0; i < globs.size(); ++i) {
      if (!plan::MatchesAny({globs[i]}, shard.name)) continue;
      pb::Matches& matches = matches_[i];
      matches.set_tensors(matches.tensors() + 1);
      if (!shard.Is(pb::Shard::BUFFER) && !shard.Is(pb::Shard::FROZEN))
        matches.set_trained(matches.trained() + 1);
      if (matches.examples_size() < kExamples) matches.add_examples(shard.name);
    }
  };
  for (const auto& [hash, ranks] : distinct) {
    for (const auto& layout : ranks->layouts()) {
      for (const Shard& shard : layout->shards) {
        if (shard.alternate() || shard.Is(pb::Shard::IGNORED)) continue;
        if (names.insert(shard.name).second && plan::MatchesAny(globs, shard.name)) count(shard);
      }
    }
  }
  return matches_;
}

}  // namespace weightsync::coordinator
