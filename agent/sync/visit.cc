#include "agent/sync/visit.h"

namespace weightsync {

absl::StatusOr<Inventory> ListInventory(const Port& port, Sink& sink, const Visit& visit, Purpose purpose) {
  pb::Hook hook;
  hook.set_padding(purpose == Purpose::kOffload);
  const absl::StatusOr<pb::Ack> ack = port.pump->RunHook(pb::Hook::LIST, visit.wait, hook);
  if (!ack.ok()) return ack.status();
  if (ack->moved()) sink.Forget();
  return SelectSubjects(ack->inventory(), {visit.spec, purpose, port.own_shards(), sink.TrainedShards(),
                                           sink.UnwrittenViews()});
}

absl::Status KeepSpare(const Port& port, const Inventory& inventory, const Wait& wait) {
  pb::Hook hook;
  for (const Subject& subject : inventory.subjects) {
    if (!subject.synced && subject.scramble) hook.add_shards(subject.number);
  }
  return port.pump->RunHook(pb::Hook::SPARE, wait, std::move(hook)).status();
}

}  // namespace weightsync
