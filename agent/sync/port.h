#pragma once

#include <memory>
#include <string>

#include "agent/plan/layout.h"
#include "agent/window/pump.h"
#include "common/status.h"
#include "peer.pb.h"

namespace weightsync {

inline std::optional<uint32_t> NumaNodeOf(const pb::DeviceClaim& claim) {
  return claim.has_numa_node() ? std::optional(claim.numa_node()) : std::nullopt;
}

// The way to one rank's memory.
struct Port {
  // A canonical box of one of the rank's shards. The arguments may come from a peer.
  absl::StatusOr<Region> RegionOf(uint32_t shard, const Box& box, const Dtype* as = nullptr) const {
    if (shard >= layout->shards.size() || !layout->shards[shard].box.Contains(box) || box.elements() == 0) {
      return Unavailable("the plan for ", name, " does not fit its shards.");
    }
    const Shard& held = layout->shards[shard];
    Region region{shard, box.Within(held.box), as != nullptr ? *as : held.dtype};
    if (region.bytes() > pump->window().slot_bytes())
      return Unavailable("the plan for ", name, " does not fit its window.");
    return region;
  }

  // Whether the engine's loader fills it, under the present plan.
  bool IsLoaders(const Shard& shard) const {
    return shard.Is(pb::Shard::LOADED) && loading != pb::SinkPlan::ADAPTER;
  }
  bool streams() const { return loading == pb::SinkPlan::STREAMED; }
  size_t own_shards() const { return layout->shards.size() - loaded; }

  std::string name;
  std::shared_ptr<const Layout> layout;
  std::shared_ptr<Pump> pump;
  std::optional<uint32_t> numa_node;  // Nearest to its GPU.
  size_t loaded = 0;                  // How many of the last shards are for the engine's loader.
  pb::SinkPlan::Loading loading = pb::SinkPlan::ADAPTER;
};

}  // namespace weightsync
