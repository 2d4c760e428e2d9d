#pragma once

#include <memory>
#include <string>

#include "agent/plan/piece.h"
#include "agent/window/pump.h"
#include "common/status.h"
#include "peer.pb.h"

namespace weightsync::window {

inline std::optional<uint32_t> NumaNodeOf(const pb::DeviceClaim& claim) {
  return claim.has_numa_node() ? std::optional(claim.numa_node()) : std::nullopt;
}

// Has the fingerprint of a canonical box, of any size, added to `sum`. `shard` has that number in the rank.
inline absl::Status AddToSum(Pass& pass, uint32_t number, const Shard& shard, const Box& box, uint64_t salt,
                             std::atomic<uint64_t>& sum) {
  const auto add = [&sum](const Contents& contents) {
    sum += contents.fingerprint;
    return absl::OkStatus();
  };
  if (!shard.box.Contains(box)) return Unavailable("a rank's plan does not fit its shards.");
  for (const Box& part : Cut(box, kBlockBytes / shard.dtype.width))
    RETURN_IF_ERROR(
        pass.Add(Step::Fingerprint({number, part.Within(shard.box), shard.dtype}, {part.offset, salt}, add)));
  return absl::OkStatus();
}

// One rank's shards, and the pump that reaches them.
struct RankMemory {
  // A canonical box of one of the rank's shards. The arguments may come from a peer.
  absl::StatusOr<Region> RegionOf(uint32_t shard, const Box& box, const Dtype* as = nullptr) const {
    if (shard >= layout->shards.size() || !layout->shards[shard].box.Contains(box) || box.elements() == 0)
      return Unavailable("the plan for ", name, " does not fit its shards.");
    const Shard& held = layout->shards[shard];
    Region region{shard, box.Within(held.box), as != nullptr ? *as : held.dtype};
    if (region.bytes() > pump->window().slot_bytes())
      return Unavailable("the plan for ", name, " does not fit its window.");
    return region;
  }

  // Whether the engine's loader fills it, under the present plan.
  bool IsLoaders(const Shard& shard) const {
    return shard.Is(pb::Shard::LOADED) && loading != pb::EnginePlan::ADAPTER;
  }
  bool loads_in_batches() const { return loading == pb::EnginePlan::BATCHED; }
  absl::Status RunHook(pb::Hook hook, const Wait& wait) const {
    return pump->RunHook(std::move(hook), wait).status();
  }
  size_t own_shards() const { return layout->shards.size() - loaded; }

  std::string name;
  std::shared_ptr<const Layout> layout;
  std::shared_ptr<Pump> pump;
  std::optional<uint32_t> numa_node;  // Nearest to its GPU.
  size_t loaded = 0;                  // How many of the last shards are for the engine's loader.
  pb::EnginePlan::Loading loading = pb::EnginePlan::ADAPTER;
};

}  // namespace weightsync::window

namespace weightsync {
using window::RankMemory;
}  // namespace weightsync
