#include "agent/audit/inventory.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "agent/plan/piece.h"
#include "common/status.h"

namespace weightsync::audit {
namespace {

// Rotary tables are computed once from the configuration, so no sync or refresh writes them again.
// The last is a copy that SGLang's own checker leaves out.
constexpr const char* kAlwaysSkipped[] = {"inv_freq",   "cos_sin_cache", "cos_cached",
                                          "sin_cached", "freqs_cis",     "_weight_fp32"};

bool IsSkipped(const Shard& shard, const Spec& spec) {
  return shard.Is(pb::Shard::MARKED) || plan::MatchesAny(spec.skip, shard.name) ||
         std::ranges::any_of(kAlwaysSkipped,
                             [&](const char* part) { return absl::StrContains(shard.name, part); });
}

}  // namespace

std::vector<Box> Chunks(const Shard& shard) {
  return Cut(Box::Whole(shard.box.extent), kBlockBytes / shard.dtype.width);
}

absl::StatusOr<Inventory> SelectSubjects(const pb::Inventory& message, const Coverage& coverage) {
  ASSIGN_OR_RETURN(const Layout layout, plan::ParseLayout(message.layout()));
  const Spec& spec = coverage.spec;
  const bool adapter_only = coverage.purpose == Purpose::kCheckAdapter;
  const bool offload = coverage.purpose == Purpose::kOffload;
  const size_t listed = coverage.own_shards + message.loaded();
  if (listed > layout.shards.size()) return LayoutError("the rank's inventory lacks some of its shards.");
  std::set<std::string_view> given;  // To the loader.
  for (size_t i = coverage.own_shards; i < listed; ++i) given.insert(layout.shards[i].name);

  std::map<uint32_t, Subject> views;
  for (uint32_t i = 0; i < layout.shards.size(); ++i) {
    const Shard& shard = layout.shards[i];
    const bool own = i < coverage.own_shards;
    // The loader's input is not the engine's memory, and tells nothing about it.
    if (shard.box.elements() == 0 || (!own && i < listed)) continue;
    if (shard.alternate() || shard.relations().within) continue;  // Other shards cover the memory.
    const bool unsourced = shard.Is(pb::Shard::OPTIONAL) && !coverage.planned.optional.contains(i);
    if (unsourced && shard.Is(pb::Shard::SELF_KEPT)) continue;
    const auto [entry, first] = views.try_emplace(shard.view, Subject{i});
    Subject& subject = entry->second;
    const bool unproven =
        shard.Is(pb::Shard::LOADED) && !shard.Is(pb::Shard::REWRITTEN) && spec.lora != Spec::Lora::kAdapter;
    // A shard that the engine has renamed may be one that spec.transfer.exclude keeps from the loader.
    const bool excluded = plan::MatchesAny(spec.exclude, shard.name) || unsourced ||
                          (unproven && !spec.exclude.empty() && !given.contains(shard.name)) ||
                          std::ranges::binary_search(coverage.planned.unwritten, shard.view);
    subject.names.push_back(shard);
    // The version that it wakes to may be from a trainer that lacks an optional tensor.
    const bool uncertain = unproven || (shard.Is(pb::Shard::OPTIONAL) && !shard.Is(pb::Shard::SELF_KEPT));
    subject.synced |= own && !excluded && !(offload && uncertain);
    subject.trained |= spec.lora == Spec::Lora::kAdapter &&
                       (shard.Is(pb::Shard::ADAPTER) || coverage.planned.trained.contains(i));
    // Nothing would bring an excluded tensor back.
    subject.scramble |=
        subject.synced || (first && (offload || !excluded) && !shard.Is(pb::Shard::READ_ONLY));
  }

  Inventory inventory;
  std::set<std::string> skipped;
  if (!adapter_only) skipped.insert(message.unreadable().begin(), message.unreadable().end());
  for (auto& [view, subject] : views) {
    if (adapter_only && !subject.trained) continue;
    if (!offload &&
        std::ranges::any_of(subject.names, [&](const Shard& shard) { return IsSkipped(shard, spec); })) {
      for (const Shard& shard : subject.names) skipped.insert(shard.name);
    } else {
      inventory.subjects.push_back(std::move(subject));
    }
  }
  inventory.skipped.assign(skipped.begin(), skipped.end());
  return inventory;
}

}  // namespace weightsync::audit
