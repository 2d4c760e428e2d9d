#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "agent/audit/inventory.h"
#include "agent/memory/arena.h"
#include "agent/tensor/view.h"
#include "agent/window/pump.h"

namespace weightsync::audit {

// A copy of an engine rank's tensors, in one arena of the agent's. It never changes.
class Snapshot {
 public:
  struct Entry {
    Subject subject;  // As it was when the copy was taken.
    const std::byte* data;
    Bytes arena;
  };
  // A run of one entry's elements that fits in a slot.
  struct Chunk {
    const Entry& entry;
    Box box;        // In the shard's own coordinates.
    int64_t first;  // The number of its first element in the shard.

    int width() const { return entry.subject.shard().dtype.width; }
    const std::byte* data() const { return entry.data + first * width(); }
    int64_t bytes() const { return box.elements() * width(); }
    ConstView view() const { return ConstView::Dense(data(), width(), box.extent); }
  };
  // An entry, and the number by which regions now reach its memory.
  using Places = std::vector<std::pair<const Entry*, uint32_t>>;
  using StepFor = std::function<Step(const Chunk& chunk, window::Region region)>;

  // Fails with a BudgetError before anything is read.
  static absl::StatusOr<std::shared_ptr<const Snapshot>> Take(const Account& account, Tag tag,
                                                              const std::string& owner,
                                                              const Inventory& inventory,
                                                              const std::shared_ptr<window::Pump>& pump,
                                                              const Wait& wait);

  // Carries out a step for each chunk.
  static absl::Status Stream(const Places& places, const std::shared_ptr<window::Pump>& pump,
                             const Wait& wait, const StepFor& step_for);
  // Writes the copies themselves.
  static absl::Status Write(const Places& places, const std::shared_ptr<window::Pump>& pump,
                            const Wait& wait);

  const std::vector<Entry>& entries() const { return entries_; }
  int64_t bytes() const;
  // Null if it has no shard of that name, box and dtype.
  const Entry* Find(const Shard& shard) const;
  // The subjects that it has a copy of, and that `wanted` accepts.
  Places Locate(const Inventory& inventory, bool (*wanted)(const Subject&) = nullptr) const;
  // A canonical box of a shard, if it has that.
  std::optional<ConstView> ViewOf(const Shard& shard, const Box& box) const;

 private:
  std::vector<Entry> entries_;
  absl::flat_hash_map<std::tuple<std::string, Box, std::string>, size_t> index_;
};

}  // namespace weightsync::audit
