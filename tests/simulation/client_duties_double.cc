// What the client's double does with the agent's batches and hooks.

#include <cstring>

#include "agent/executor/cpu_executor.h"
#include "agent/executor/parser.h"
#include "tests/simulation/client_double.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {

void ClientDouble::Train(const Weights& next) {
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    const uint16_t* const before = weights_.tensors[tensor].data();
    const uint16_t* const after = next.tensors[tensor].data();
    uint16_t* const marks = marks_.tensors[tensor].data();
    for (int i = 0; i < kRows * kColumns; ++i) marks[i] |= before[i] ^ after[i];
  }
  weights_ = next;
}

pb::Ack ClientDouble::Obey(const pb::ToRank& message) {
  Require(message.has_hook() || message.has_batch(), "the agent sent a message out of turn.");
  Sleep(Dice().UpTo(2ms));
  pb::Ack ack;
  const pb::Batch& batch = message.batch();
  ack.set_slot(batch.slot());
  ack.set_hook(message.has_hook());
  if (message.has_hook() && !raised_) RunHook(message.hook(), ack);
  if (message.has_batch() && !raised_) RunList(batch);
  if (raised_) ack.set_error("an error that was asked for");
  return ack;
}

void ClientDouble::RunHook(const pb::Hook& hook, pb::Ack& ack) {
  switch (hook.kind()) {
    case pb::Hook::PREPARE:
      ack.mutable_marks()->set_since(marked_since_);
      ack.mutable_marks()->mutable_unmarked()->Resize(kTensors, 0);
      break;
    case pb::Hook::BEFORE_UPDATE:
      join_.set_holds(0);
      torn_ = true;
      break;
    case pb::Hook::LIST:
      *ack.mutable_inventory()->mutable_layout() = join_.layout();
      break;
    case pb::Hook::NOTE:
      if (doubt_.empty()) doubt_ = hook.doubt();
      overwritten_ = hook.overwritten();
      break;
    default:  // The rest are for adapters, GPUs and tensors that no sync carries.
      break;
  }
}

void ClientDouble::RunList(const pb::Batch& batch) {
  static const std::unique_ptr<executor::Executor> cpu = executor::CreateCpuExecutor();
  const Box box = sharding_.box();
  const int64_t first = box.offset[0] * kColumns + box.offset[1];
  std::array<ws_shard, kTensors> shards;
  std::array<ws_marks, kTensors> marks;
  std::array<std::array<uint8_t, kRows * kColumns / 8>, kTensors> bits = {};
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    shards[tensor] = {.address = reinterpret_cast<uint64_t>(&weights_.tensors[tensor][first]),
                      .device = WS_CPU,
                      .axes = 2,
                      .type = static_cast<uint8_t>(list::Type::kBfloat16),
                      .width = sizeof(uint16_t),
                      .axis = {{box.extent[0], kColumns}, {box.extent[1], 1}}};
    marks[tensor] = {reinterpret_cast<uint64_t>(bits[tensor].data()), first};
    for (int i = 0; i < kRows * kColumns && trainer(); ++i)
      bits[tensor][i / 8] |= (marks_.tensors[tensor][i] != 0 ? 1 : 0) << (i % 8);
  }
  const executor::Scope scope{!trainer(), shards, marks.data(), socket_->memories()};
  executor::ParsedList list;
  try {
    executor::ParseList(scope, list::kHostWindow, batch.list_offset(), batch.list_bytes(), list);
  } catch (const executor::Failure& failure) {
    // An agent empties the window of a rank that it has dropped, which then hears why.
    const executor::Memory& window = scope.memories.at(list::kHostWindow);
    const auto empty = [](std::byte byte) { return byte == std::byte{0}; };
    return Require(std::all_of(window.data, window.data + window.bytes, empty), failure.what());
  }
  for (size_t i = 0; i < list.tasks.size() && !raised_; ++i) {
    executor::Task& task = list.tasks[i];
    if (Writes(task.op)) NoteWrite(task);
    cpu->Run({&task, 1}, *list.memory);
    task.result.done = 1;
    std::memcpy(list.results + i * sizeof(list::Result), &task.result, sizeof(list::Result));
  }
}

// One that raises does half its work.
void ClientDouble::NoteWrite(executor::Task& task) {
  Require(torn_, "an engine was written before its before_update had run.");
  ++result_.writes;
  raised_ = std::exchange(raises_, false);
  if (Patches(task.op)) {
    result_.most_patches = std::max(result_.most_patches, ++patches_[task.box]);
    Reach(task.op == list::Op::kAdd ? kDeltaApplied : kValuesApplied);
    task.count /= raised_ ? 2 : 1;
  } else if (raised_) {
    task.extent[0] = (task.extent[0] + 1) / 2;
    task.elements = task.extent[0] * task.extent[1];
  }
}

}  // namespace weightsync::simulation
