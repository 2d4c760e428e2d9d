#include "tests/simulation/lists.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "agent/executor/executor.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {

ws_shard TableEntry(Tensor& tensor, const Box& box) {
  return {.address = reinterpret_cast<uint64_t>(&tensor[box.offset[0] * kColumns + box.offset[1]]),
          .device = WS_CPU,
          .axes = 2,
          .type = static_cast<uint8_t>(list::Type::kBfloat16),
          .width = sizeof(uint16_t),
          .axis = {{box.extent[0], kColumns}, {box.extent[1], 1}}};
}

void RunList(const executor::Scope& scope, const pb::Batch& batch,
             absl::FunctionRef<bool(executor::Task&, uint32_t shard)> before_write) {
  static const std::unique_ptr<executor::Executor> cpu = executor::CreateCpuExecutor();
  executor::ParsedList list;
  try {
    executor::ParseList(scope, list::kHostWindow, batch.list_offset(), batch.list_bytes(), list);
  } catch (const executor::Failure& failure) {
    // An agent empties the window of a rank that it has dropped, and then tells the rank why.
    const executor::Memory& window = scope.memories.at(list::kHostWindow);
    const auto empty = [](std::byte byte) { return byte == std::byte{0}; };
    return Require(std::all_of(window.data, window.data + window.bytes, empty), failure.what());
  }
  bool go_on = true;
  for (size_t i = 0; i < list.tasks.size() && go_on; ++i) {
    executor::Task& task = list.tasks[i];
    go_on = !Writes(task.op) || before_write(task, list.locations[i].shard);
    cpu->Run({&task, 1}, *list.memory);
    task.result.done = 1;
    std::memcpy(list.results + i * sizeof(list::Result), &task.result, sizeof(list::Result));
  }
}

}  // namespace weightsync::simulation
