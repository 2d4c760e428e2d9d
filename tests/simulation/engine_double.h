#pragma once

#include <map>
#include <string>
#include <vector>

#include "tests/simulation/loader_double.h"
#include "tests/simulation/role_double.h"

namespace weightsync::simulation {

// What an engine passes to its Subscriber. All but the first come with load=.
enum class Target {
  kInPlace,      // Every tensor.
  kEmpty,        // {}: the loader takes the model or, under lora.mode Adapter, the adapter.
  kPartial,      // A list of Shard with the first tensor. The loader takes the second.
  kLoaderFills,  // A mapping of every tensor, which the agent only audits and offloads.
};
// As traces and conversations.txt spell it.
const char* NameOf(Target target);

// Stands for a Subscriber's own part, and for its engine: the weights, the hooks and the loader.
class EngineDouble final : public RoleDouble {
 public:
  // What the engine has seen in the present call, or else in the last.
  struct Activity {
    std::array<int, kTensors> writes = {};    // Steps of lists, to each tensor in the target.
    std::map<const std::byte*, int> patches;  // By the address of the box.
    std::vector<LoaderDouble::Input> loaded;
    bool paused = false;  // before_update has run, and after_update has not.
    bool written_unpaused = false;

    int total_writes() const { return writes[kFrozenTensor] + writes[kAdapterTensor]; }
    bool changed() const { return total_writes() > 0 || !loaded.empty(); }
  };
  enum class Failure { kNone, kInWriteOrLoad, kInAfterUpdate };

  EngineDouble(Sharding sharding, const Weights& weights, Target target, bool has_before_update)
      : sharding_(sharding), target_(target), has_before_update_(has_before_update), weights_(weights) {}

  const Sharding& sharding() const { return sharding_; }
  Target target() const { return target_; }
  // The target has this many tensors, the first of the model.
  int target_tensors() const;
  Weights& weights() { return weights_; }
  const std::string& adapter_config() const { return adapter_config_; }
  const Activity& activity() const { return activity_; }
  // An update has begun to write, and none has succeeded since.
  bool torn() const { return torn_; }
  bool offloaded() const { return offloaded_; }
  // The engine raises once, at the next such place. A write or a load that raises does half its work.
  void FailNext(Failure failure) { failure_ = failure; }

  void FillJoin(pb::Join& join) const override;
  void BeginCall(pb::Call& call) override;
  absl::Status RunHook(const pb::Hook& hook, pb::Ack& ack) override;
  absl::Status RunBatch(const pb::Batch& batch, const Memories& memories) override;
  void EndCall(const pb::Call& call, const absl::StatusOr<pb::Report>& report) override;

 private:
  pb::Layout TargetLayout(bool for_inventory) const;
  void ListInventory(pb::Inventory& inventory) const;
  void KeepSpare(const pb::ShardNumbers& wanted);
  void NoteWrite();
  void WriteSpareBack();
  absl::Status Load(bool last);
  absl::Status AfterUpdate();
  absl::Status RaiseIfDue(Failure place);

  const Sharding sharding_;
  const Target target_;
  const bool has_before_update_;
  Weights weights_;
  std::string adapter_config_;
  LoaderDouble loader_;
  Failure failure_ = Failure::kNone;
  Activity activity_;

  bool fresh_ = true;  // No update has returned a version.
  bool torn_ = false;
  bool overwritten_ = false;  // It no longer holds the weights that it started with.
  bool offloaded_ = false;
  bool loaded_once_ = false;  // So the client has seen that the loader writes every tensor.
  std::string fatal_error_;
  std::map<uint32_t, Tensor> spare_;  // By tensor.
  std::map<uint32_t, Tensor> spare_before_call_;
};

}  // namespace weightsync::simulation
