#include "agent/audit/engine.h"

namespace weightsync::audit {

absl::StatusOr<Inventory> Engine::List(const Spec& spec, Purpose purpose, const Wait& wait) {
  pb::Hook hook;
  hook.mutable_list()->set_padding(purpose == Purpose::kOffload);
  ASSIGN_OR_RETURN(const pb::Ack ack, memory.pump->RunHook(std::move(hook), wait));
  if (ack.moved()) verifier.Forget();
  return SelectSubjects(ack.inventory(), {spec, purpose, memory.own_shards(), planned});
}

absl::Status Engine::KeepSpare(const Inventory& inventory, const Wait& wait) const {
  pb::ShardNumbers spared;
  for (const Subject& subject : inventory.subjects) {
    if (!subject.synced && subject.scramble) spared.add_shards(subject.number);
  }
  return memory.RunHook(window::HookOf(&pb::Hook::mutable_keep_spare, std::move(spared)), wait);
}

}  // namespace weightsync::audit
