// What the client's double does with the agent's batches and hooks.

#include <cstring>

#include "agent/kernels/marks.h"
#include "tests/simulation/client_double.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

constexpr int kNumbersPerStep = 4;

template <typename Value>
Value Load(const std::byte* array, int64_t index) {
  Value value;
  std::memcpy(&value, array + index * sizeof(Value), sizeof(Value));
  return value;
}

}  // namespace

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
  if (batch.forget()) regions_.clear();
  regions_.insert(regions_.end(), batch.regions().begin(), batch.regions().end());
  if (message.has_hook() && !raised_) RunHook(message.hook(), ack);
  for (int i = 0; i < batch.steps_size() && !raised_; i += kNumbersPerStep) {
    RunStep(static_cast<pb::Batch::Op>(batch.steps(i)), batch.steps(i + 1),
            &socket_->window()->slots.at(batch.slot()).at(batch.steps(i + 2)), batch.steps(i + 3));
  }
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

void ClientDouble::RunStep(pb::Batch::Op op, int64_t number, std::byte* bytes, int64_t count) {
  const pb::Region& region = regions_.at(number);
  const Box shard = sharding_.box();
  const int64_t top = shard.offset[0] + region.offset(0);
  const int64_t left = shard.offset[1] + region.offset(1);
  const int64_t rows = region.extent(0);
  const int64_t columns = region.extent(1);
  const auto at = [&](Weights& weights, int64_t index) -> uint16_t& {
    return weights.At(region.shard(), top + index / columns, left + index % columns);
  };
  const size_t row_bytes = columns * sizeof(uint16_t);

  if (op == pb::Batch::FILL || op == pb::Batch::FILL_MARKED) {
    for (int64_t row = 0; row < rows; ++row)
      std::memcpy(bytes + row * row_bytes, &at(weights_, row * columns), row_bytes);
    if (op == pb::Batch::FILL) return;
    std::byte* const marks = bytes + RoundUp(rows * static_cast<int64_t>(row_bytes), kAlignment);
    std::memset(marks, 0, MarkBytes(rows * columns));
    for (int64_t i = 0; i < rows * columns; ++i) {
      if (at(marks_, i) != 0) marks[i / 8] |= std::byte{1} << (i % 8);
    }
    return;
  }

  Require(!trainer(), "a trainer's tensors were written.");
  Require(torn_, "an engine was written before its before_update had run.");
  ++result_.writes;
  raised_ = std::exchange(raises_, false);
  if (op == pb::Batch::DRAIN) {
    for (int64_t row = 0; row < (raised_ ? rows / 2 : rows); ++row)
      std::memcpy(&at(weights_, row * columns), bytes + row * row_bytes, row_bytes);
    return;
  }
  result_.most_patches = std::max(result_.most_patches, ++patches_[number]);
  Reach(op == pb::Batch::PATCH ? kDeltaApplied : kValuesApplied);
  for (int64_t i = 0; i < (raised_ ? count / 2 : count); ++i) {
    uint16_t& element = at(weights_, Load<int64_t>(bytes, i));
    element = (op == pb::Batch::PATCH ? element : 0) + Load<uint16_t>(bytes + count * sizeof(int64_t), i);
  }
}

}  // namespace weightsync::simulation
