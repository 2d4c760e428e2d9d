#pragma once

#include <deque>
#include <span>
#include <unordered_map>
#include <vector>

#include "agent/executor/executor.h"
#include "agent/executor/weightsync_rank.h"

namespace weightsync::executor {

// All that a list may name.
struct Scope {
  bool writable = false;
  std::span<const ws_shard> shards;
  const ws_marks* marks = nullptr;
  std::unordered_map<uint32_t, Memory> memories;
};

// Where a task's box is, for an executor that cannot go by its address.
struct Location {
  uint32_t shard;
  int32_t device;
  uint32_t offset[list::kMaxAxes];
};

struct ParsedList {
  const Memory* memory = nullptr;
  std::byte* results = nullptr;
  std::vector<Task> tasks;
  std::vector<Location> locations;  // One for each task.
  // What tasks point to.
  std::deque<Encoding> encodings;
  std::deque<Arrangement> arrangements;
};

// Checks a box against the bound shards. Throws Failure.
Blocks ParseBlocks(const Scope& scope, const ws_blocks& box);

// Any bytes are safe to pass. Throws Failure, which names the step and its fault. It reuses `out`'s memory.
void ParseList(const Scope& scope, uint32_t memory, int64_t offset, int64_t bytes, ParsedList& out);

}  // namespace weightsync::executor
