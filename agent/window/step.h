#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "agent/executor/list.h"
#include "agent/memory/arena.h"
#include "agent/plan/layout.h"
#include "agent/tensor/view.h"

namespace weightsync::window {

// A box in a shard's own coordinates, and the dtype that the agent takes it in.
struct Region {
  uint32_t shard;
  Box box;
  Dtype dtype;

  int64_t bytes() const { return box.elements() * dtype.width; }
};

// A rank's result for one step. The pointers are into its window, so they are valid only during Step::use,
// and the rank may be writing there.
struct Contents {
  uint64_t fingerprint = 0;           // If the step has keys.
  std::optional<int64_t> non_finite;  // The row-major index of the first, if the step is screened.
  ConstView view;                     // Of a read that has no twin.

  // How many elements differ or are marked. They are listed unless `positions` is null.
  int64_t count = 0;
  const std::byte* positions = nullptr;
  const std::byte* values = nullptr;
};

// One pass of a rank's over a region, and the agent's side of it. A rank carries steps out in order, but the
// agent works on several batches at once.
struct Step {
  struct Keys {
    Dims origin;
    uint64_t salt;
  };
  using Use = std::function<absl::Status(const Contents&)>;

  static Step Fingerprint(Region&& region, Keys&& keys, Use&& use) {
    return {.op = list::Op::kFingerprint,
            .region = std::move(region),
            .keys = std::move(keys),
            .use = std::move(use),
            .brief = true};
  }
  // Reads the region into the host window.
  static Step Read(Region region, std::optional<Keys> keys, Use use) {
    return {
        .op = list::Op::kRead, .region = std::move(region), .keys = std::move(keys), .use = std::move(use)};
  }
  // `twin` is the agent's copy of the region. The step reads into it, writes from it, or diffs against it.
  // `owner` keeps its whole allocation alive. The rank reaches a shared arena itself. For other memory the
  // agent copies, by way of the device window if the twin is on a device.
  static Step With(list::Op op, Region region, const ConstView& twin, std::shared_ptr<const void> owner) {
    const memory::SharedArena* arena = memory::SharedArenaOf(owner);
    if (arena != nullptr && op == list::Op::kRead && !arena->writable) arena = nullptr;
    return {.op = op,
            .region = std::move(region),
            .twin = twin,
            .owner = std::move(owner),
            .arena = arena,
            .brief = true};
  }

  // Takes over the keys and the use of a step that only fingerprints the same region.
  void TakeCheck(Step& check) {
    keys = std::exchange(check.keys, std::nullopt);
    use = std::move(check.use);
  }

  list::Op op;
  Region region;
  std::optional<Keys> keys;  // Asks for the fingerprint.
  bool screened = false;     // Asks for NaNs and infinities.
  int64_t count = 0;         // How many changes a patch has, or a diff has room to list.

  ConstView twin;
  std::shared_ptr<const void> owner;
  const memory::SharedArena* arena = nullptr;

  // Runs before the rank gets the step. It puts a patch, or the bytes of a write with no twin, in the slot.
  std::function<absl::Status(std::byte*)> fill;
  Use use;  // Runs after the rank has answered.

  // The agent's side is not worth waking the pool for. It may run on the thread that reads the rank's socket,
  // so it must hold locks only briefly and wait for nothing else.
  bool brief = false;
};

}  // namespace weightsync::window

namespace weightsync {
using window::Contents, window::Step;
}  // namespace weightsync
