#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "agent/plan/layout.h"
#include "common/spec.h"

namespace weightsync::audit {

// One view of an engine's memory that the checker covers.
struct Subject {
  uint32_t number;           // In regions.
  std::vector<Shard> names;  // The shards that are this view. Reports use the first.
  bool synced = false;       // Updates write it.
  bool trained = false;      // It is the adapter's, or is trained with it.
  bool scramble = false;     // Otherwise it is only compared.

  const Shard& shard() const { return names.front(); }
};

// The shard in runs that fit in a slot, in its own coordinates.
std::vector<Box> Chunks(const Shard& shard);

struct Inventory {
  std::vector<Subject> subjects;
  std::vector<std::string> skipped;
};

enum class Purpose {
  kCheckAll,
  kCheckAdapter,
  kOffload,  // Nothing that can be read is skipped, and `scramble` stands for the loss of the memory.
};

// What the present plan does with a rank's shards. Empty if it has none.
struct PlannedShards {
  // The OPTIONAL ones that it writes.
  absl::flat_hash_set<uint32_t> optional;
  // Those that it writes and, under lora.mode Adapter, does not hold frozen.
  absl::flat_hash_set<uint32_t> trained;
  // In order, the views of memory that it writes neither themselves nor through a tie.
  std::vector<uint32_t> unwritten;
};

// What the agent knows of the rank whose inventory it reads.
struct Coverage {
  const Spec& spec;
  Purpose purpose;
  size_t own_shards;
  const PlannedShards& planned;  // It may be older than `spec`.
};

// Decides what is checked. Fails with a LayoutError on a message that is not valid.
absl::StatusOr<Inventory> SelectSubjects(const pb::Inventory& message, const Coverage& coverage);

}  // namespace weightsync::audit
