#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "agent/plan/layout.h"
#include "agent/window/window.h"
#include "window.pb.h"

namespace weightsync {

// A box in a shard's own coordinates, and the dtype that it has in a slot.
struct Region {
  uint32_t shard;
  Box box;
  Dtype dtype;

  int64_t bytes() const { return box.elements() * dtype.width; }

  bool operator==(const Region&) const = default;
  template <typename H>
  friend H AbslHashValue(H state, const Region& region) {
    return H::combine(std::move(state), region.shard, region.box);
  }
};

// A region that a rank has filled, in its host window or its device window.
struct Contents {
  ConstView view;
  const Kernels& kernels;    // They reach `view`.
  uint64_t fingerprint = 0;  // If the step has keys.
};

// One thing for a rank to do with part of a slot, and the agent's side of it, which runs after a fill and
// before the other ops. A rank carries steps out in order, but the agent works on several slots at once.
struct Step {
  struct Keys {
    Dims origin;
    uint64_t salt;
  };
  using Use = std::function<absl::Status(const Contents&)>;

  // These need no host memory, so they go through a device window if the rank has one.
  static Step Read(Region region, std::optional<Keys> keys, Use use);
  // A fill that ends in `twin`, or a drain that starts there. `owner` keeps the whole allocation that it is
  // in.
  static Step Copy(pb::Batch::Op op, Region region, const ConstView& twin, std::shared_ptr<const void> owner);

  int64_t bytes() const;
  bool fills() const { return op == pb::Batch::FILL || op == pb::Batch::FILL_MARKED; }
  bool portable() const { return work == nullptr; }

  pb::Batch::Op op;
  Region region;
  int64_t count = 0;  // Of a patch's positions.
  // Is given the step's bytes in the host window.
  std::function<absl::Status(std::byte*)> work;

  // In place of `work`, any of these in this order.
  ConstView twin;
  std::shared_ptr<const void> owner;
  std::optional<Keys> keys;
  Use use;

  // The agent's side is a copy or a fingerprint, and is not worth waking the pool for. It may run on the
  // thread that reads the rank's socket, so it must hold locks only briefly and wait for nothing else.
  bool brief = false;
};

// Gives each of a batch's steps its place in the host slot or the device slot.
//
// In the host slot a fill takes the room of writes that the rank has carried out, so that twice as much fits
// and half as much cache is used. A write starts after the place of the next fill: were the two the same, a
// rank that made neither copy would seem to hold what it was sent. On a device the steps lie end to end.
class Seating {
 public:
  struct Seat {
    bool on_device;
    int64_t offset;
    int64_t end;
  };

  explicit Seating(bool has_device) : has_device_(has_device) {}

  Seat Next(const Step& step);

 private:
  bool has_device_;
  int64_t device_end_ = 0;
  int64_t fills_end_ = 0;
  int64_t writes_end_ = 0;
};

struct ListedCopy {
  pb::Batch::Op op;
  Region region;
  int64_t offset;  // In its slot.
  int64_t count;
};

// What the rank is told to do. A torch call takes longer than a GPU needs for a block, and about a third as
// long as a CPU does, so steps that continue one another become one copy.
std::vector<ListedCopy> ListCopies(std::span<const Step> steps, bool has_device);

// Does the agent's side of the steps that fill slot `index`, or of the others.
absl::Status WorkOn(std::span<const Step> steps, bool fills, int index, const Window& host,
                    const Window* device);

}  // namespace weightsync
