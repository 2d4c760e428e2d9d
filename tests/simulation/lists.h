// Runs the agent's lists on a double's tensors, with the rank library's real parser and CPU executor.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "agent/executor/parser.h"
#include "tests/simulation/model.h"

namespace weightsync::simulation {

// The entry in a rank's table of shards for `box` of `tensor`. No list may name an empty box.
ws_shard TableEntry(Tensor& tensor, const Box& box);

// `before_write` sees each task that writes, with its shard's number, and may shorten it. If it returns
// false, that task is the last to run.
void RunList(const executor::Scope& scope, const pb::Batch& batch,
             absl::FunctionRef<bool(executor::Task&, uint32_t shard)> before_write);

}  // namespace weightsync::simulation
