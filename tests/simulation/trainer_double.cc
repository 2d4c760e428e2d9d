#include "tests/simulation/trainer_double.h"

#include "tests/simulation/lists.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {

void TrainerDouble::Train(const Weights& next, std::string adapter_config) {
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    const uint16_t* const before = weights_[tensor].data();
    const uint16_t* const after = next[tensor].data();
    uint16_t* const marks = marks_[tensor].data();
    for (int i = 0; i < kRows * kColumns; ++i) marks[i] |= before[i] ^ after[i];
  }
  weights_ = next;
  adapter_config_ = std::move(adapter_config);
}

void TrainerDouble::FillJoin(pb::Join& join) const {
  join.set_role(pb::Join::TRAINER);
  join.set_optimizer(true);
  // The agent heeds FROZEN only under lora.mode Adapter.
  sharding_.AddShard(kFrozenTensor, pb::Shard::FROZEN, *join.mutable_layout());
  sharding_.AddShard(kAdapterTensor, pb::Shard::NO_TRAIT, *join.mutable_layout());
}

void TrainerDouble::BeginCall(pb::Call& call) {
  if (call.kind() == pb::Call::PUBLISH) call.set_publishes(++publishes_);
}

absl::Status TrainerDouble::RunHook(const pb::Hook& hook, pb::Ack& ack) {
  if (hook.has_sample()) return absl::OkStatus();  // The doubles take no samples.
  Require(hook.has_prepare(), "a trainer was sent the hook ", hook.ShortDebugString());
  pb::Ack::Prepared& prepared = *ack.mutable_prepared();
  if (hook.prepare().lora() == pb::Hook::Prepare::ADAPTER) prepared.set_adapter(adapter_config_);
  marking_ = hook.prepare().adamw();
  if (marking_) {
    pb::Marks& marks = *prepared.mutable_marks();
    marks.set_since(marked_since_);
    marks.mutable_unmarked()->Resize(kTensors, marked_since_ == 0 ? 1 : 0);
    if (marked_since_ == 0) marks.add_reasons("it has not been published with marks");
  } else {
    marked_since_ = 0;
  }
  return absl::OkStatus();
}

absl::Status TrainerDouble::RunBatch(const pb::Batch& batch, const Memories& memories) {
  const Box box = sharding_.box();
  std::array<ws_shard, kTensors> shards;
  std::array<ws_marks, kTensors> marks;
  std::array<std::array<uint8_t, kRows * kColumns / 8>, kTensors> bits = {};
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    shards[tensor] = TableEntry(weights_[tensor], box);
    marks[tensor] = {reinterpret_cast<uint64_t>(bits[tensor].data()),
                     box.offset[0] * kColumns + box.offset[1]};
    for (int i = 0; i < kRows * kColumns && marking_; ++i)
      bits[tensor][i / 8] |= (marks_[tensor][i] != 0 ? 1 : 0) << (i % 8);
  }
  // The parser refuses a list that writes.
  RunList({/*writable=*/false, shards, marks.data(), memories}, batch,
          [](executor::Task&, uint32_t) { return true; });
  return absl::OkStatus();
}

void TrainerDouble::EndCall(const pb::Call& call, const absl::StatusOr<pb::Report>& report) {
  if (call.kind() != pb::Call::PUBLISH || !report.ok() || !marking_) return;
  marks_ = {};
  marked_since_ = report->version();
}

}  // namespace weightsync::simulation
