#include "tests/simulation/engine_double.h"

#include <algorithm>

#include "common/status.h"
#include "tests/simulation/lists.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

void Halve(executor::Task& task) {
  if (Patches(task.op)) {
    task.count /= 2;
  } else {
    task.extent[0] = (task.extent[0] + 1) / 2;
    task.elements = task.extent[0] * task.extent[1];
  }
}

}  // namespace

const char* NameOf(Target target) {
  constexpr std::array kNames = {"target_in_place", "target_empty", "target_partial", "target_loader_fills"};
  return kNames.at(static_cast<size_t>(target));
}

int EngineDouble::target_tensors() const {
  return target_ == Target::kEmpty ? 0 : target_ == Target::kPartial ? 1 : kTensors;
}

pb::Layout EngineDouble::TargetLayout(bool for_inventory) const {
  uint32_t traits = pb::Shard::NO_TRAIT;
  if (target_ == Target::kLoaderFills)
    traits = pb::Shard::LOADED | (for_inventory && loaded_once_ ? pb::Shard::REWRITTEN : pb::Shard::NO_TRAIT);
  pb::Layout layout;
  for (int tensor = 0; tensor < target_tensors(); ++tensor) sharding_.AddShard(tensor, traits, layout);
  return layout;
}

void EngineDouble::FillJoin(pb::Join& join) const {
  join.set_role(pb::Join::ENGINE);
  join.set_offloaded(offloaded_);
  *join.mutable_layout() = TargetLayout(/*for_inventory=*/false);
  join.mutable_layout()->set_loader(target_ != Target::kInPlace);
}

void EngineDouble::BeginCall(pb::Call& call) {
  activity_ = {};
  if (call.kind() == pb::Call::OFFLOAD) {
    overwritten_ |= torn_;
    spare_before_call_ = spare_;
  }
  // "Nothing has been published" is no answer for a torn engine, unless it is about to wake.
  if (call.kind() == pb::Call::UPDATE && torn_ && !offloaded_)
    call.set_version(std::max<uint64_t>(call.version(), 1));
  call.set_fresh(fresh_);
  call.set_own_load(fresh_ && !overwritten_);
  call.set_has_hook(has_before_update_);
  call.set_fatal_error(fatal_error_);
  call.set_spare(!spare_.empty());
  call.set_offloaded(offloaded_);
}

void EngineDouble::EndCall(const pb::Call& call, const absl::StatusOr<pb::Report>& report) {
  loader_.DropBatch();
  if (call.kind() == pb::Call::OFFLOAD) {
    offloaded_ = report.ok();
    if (!offloaded_) spare_ = spare_before_call_;
  } else if (call.kind() == pb::Call::UPDATE && report.ok()) {
    fresh_ &= report->version() == 0;
    if (offloaded_) spare_.clear();
    torn_ = offloaded_ = false;
  }
}

absl::Status EngineDouble::RunHook(const pb::Hook& hook, pb::Ack& ack) {
  switch (hook.body_case()) {
    case pb::Hook::kBeforeUpdate:
      torn_ = activity_.paused = true;
      break;
    case pb::Hook::kAfterUpdate:
      return AfterUpdate();
    case pb::Hook::kAdopt:
      adapter_config_ = hook.adopt().adapter();
      break;
    case pb::Hook::kList:
      loader_.DropBatch();
      ListInventory(*ack.mutable_inventory());
      break;
    case pb::Hook::kNote:
      if (fatal_error_.empty()) fatal_error_ = hook.note().fatal_error();
      overwritten_ = hook.note().overwritten();
      break;
    case pb::Hook::kKeepSpare:
      KeepSpare(hook.keep_spare());
      break;
    case pb::Hook::kRecover:
      WriteSpareBack();
      break;
    case pb::Hook::kConfirm:
      for (const uint32_t shard : hook.confirm().shards())
        Require(spare_.contains(shard), "a wake has no source for shard ", shard, ".");
      break;
    case pb::Hook::kAllocate:
      loader_.Allocate(hook.allocate());
      break;
    case pb::Hook::kBeginBatch:
      loader_.BeginBatch(hook.begin_batch());
      break;
    case pb::Hook::kAbortLoad:
      Reach(kLoadAbandoned);
      loader_.BeginBatch({});
      break;
    case pb::Hook::kLoadBatch:
      return Load(hook.load_batch().last());
    case pb::Hook::kSample:  // The doubles take no samples.
      break;
    default:
      Fail("an engine was sent the hook " + hook.ShortDebugString());
  }
  return absl::OkStatus();
}

void EngineDouble::ListInventory(pb::Inventory& inventory) const {
  pb::Layout& layout = *inventory.mutable_layout() = TargetLayout(/*for_inventory=*/true);
  for (const pb::Shard& input : loader_.layout().shards()) {
    pb::Shard& shard = *layout.add_shards() = input;
    shard.set_view(layout.shards_size() - 1);
  }
  inventory.set_loaded(loader_.layout().shards_size());
}

void EngineDouble::KeepSpare(const pb::ShardNumbers& wanted) {
  spare_.clear();
  for (const uint32_t shard : wanted.shards()) {
    Require(std::cmp_less(shard, target_tensors()), "shard ", shard,
            " needs no spare: it is not the engine's.");
    spare_[shard] = weights_[shard];
  }
}

void EngineDouble::NoteWrite() {
  Require(torn_, "an engine was written before its before_update had run.");
  activity_.written_unpaused |= !activity_.paused;
}

void EngineDouble::WriteSpareBack() {
  NoteWrite();
  for (const auto& [tensor, values] : spare_) {
    weights_[tensor] = values;
    ++activity_.writes[tensor];
  }
}

absl::Status EngineDouble::Load(bool last) {
  Require(activity_.paused, "an engine's loader was called outside its pause.");
  for (const LoaderDouble::Input& input : loader_.Take()) {
    activity_.loaded.push_back(input);
    const absl::Status raised = RaiseIfDue(Failure::kInWriteOrLoad);
    std::copy_n(input.values.begin(), input.values.size() / (raised.ok() ? 1 : 2),
                weights_[input.tensor].begin());
    Reach(kLoaderRaised, !raised.ok());
    RETURN_IF_ERROR(raised);
  }
  loaded_once_ |= last;
  return absl::OkStatus();
}

absl::Status EngineDouble::AfterUpdate() {
  if (loader_.resident()) RETURN_IF_ERROR(Load(/*last=*/true));
  activity_.paused = false;
  return RaiseIfDue(Failure::kInAfterUpdate);
}

absl::Status EngineDouble::RaiseIfDue(Failure place) {
  if (failure_ != place) return absl::OkStatus();
  failure_ = Failure::kNone;
  return absl::InternalError("RuntimeError: planned");
}

absl::Status EngineDouble::RunBatch(const pb::Batch& batch, const Memories& memories) {
  // The loader may replace the engine's tensors, so lists cannot reach those during a batch.
  const Box box = loader_.in_batch() ? Box::Whole({0, 0}) : sharding_.box();
  std::vector<ws_shard> table;
  table.reserve(2 * size_t{kTensors});
  for (int tensor = 0; tensor < target_tensors(); ++tensor)
    table.push_back(TableEntry(weights_[tensor], box));
  loader_.AddTableEntries(table);

  absl::Status raised;
  RunList({/*writable=*/true, table, nullptr, memories}, batch, [&](executor::Task& task, uint32_t shard) {
    NoteWrite();
    if (Patches(task.op)) {
      ++activity_.patches[task.box];
      Reach(task.op == list::Op::kAdd ? kDeltaApplied : kValuesApplied);
    }
    if (std::cmp_greater_equal(shard, target_tensors())) return true;
    ++activity_.writes[shard];
    raised = RaiseIfDue(Failure::kInWriteOrLoad);
    if (!raised.ok()) Halve(task);
    return raised.ok();
  });
  return raised;
}

}  // namespace weightsync::simulation
