#include "tests/simulation/loader_double.h"

#include <algorithm>

#include "tests/simulation/lists.h"
#include "tests/simulation/scheduler.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {

LoaderDouble::Input& LoaderDouble::AddInput(int number) {
  Require(number < layout_.shards_size(), "the loader has no tensor number ", number, ".");
  const std::string& name = layout_.shards(number).name();
  const auto tensor = static_cast<int>(std::ranges::find(kTensorNames, name) - kTensorNames.begin());
  Require(tensor < kTensors, "the loader was offered ", name, ", which the model does not have.");
  return inputs_[number] = {tensor, {}};
}

void LoaderDouble::Allocate(const pb::Hook::Allocate& hook) {
  if (resident_ && !hook.batched() && hook.layout().SerializeAsString() == layout_.SerializeAsString())
    return;
  layout_ = hook.layout();
  resident_ = !hook.batched();
  inputs_.clear();
  for (int number = 0; resident_ && number < layout_.shards_size(); ++number) AddInput(number);
}

void LoaderDouble::BeginBatch(const pb::ShardNumbers& batch) {
  Require(!resident_, "a loader whose tensors are resident was sent a batch.");
  inputs_.clear();
  // The real client's memory for a batch is not initialised either.
  for (const uint32_t number : batch.shards()) Scramble(AddInput(static_cast<int>(number)).values, Dice());
}

void LoaderDouble::DropBatch() {
  if (!resident_) inputs_.clear();
}

void LoaderDouble::AddTableEntries(std::vector<ws_shard>& table) {
  static Tensor absent;
  for (int number = 0; number < layout_.shards_size(); ++number) {
    const auto input = inputs_.find(number);
    table.push_back(input == inputs_.end() ? TableEntry(absent, Box::Whole({0, 0}))
                                           : TableEntry(input->second.values, Box::Whole({kRows, kColumns})));
  }
}

std::vector<LoaderDouble::Input> LoaderDouble::Take() {
  std::vector<Input> taken;
  taken.reserve(inputs_.size());
  for (const auto& [number, input] : inputs_) taken.push_back(input);
  DropBatch();
  return taken;
}

}  // namespace weightsync::simulation
