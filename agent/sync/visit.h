#pragma once

#include "agent/checker/inventory.h"
#include "agent/sync/sink.h"

namespace weightsync {

// What a call of an engine rank brings to its auditor and its offloader.
struct Visit {
  const Spec& spec;
  const Wait& wait;
};

// Asks the rank what it holds. Regions use the inventory's numbers until the next hook.
absl::StatusOr<Inventory> ListInventory(const Port& port, Sink& sink, const Visit& visit, Purpose purpose);

// Has the client keep a spare of what it would lose with the agent: the subjects that are about to be
// scrambled or given up, and that no sync carries. With none, it drops its spare.
absl::Status KeepSpare(const Port& port, const Inventory& inventory, const Wait& wait);

}  // namespace weightsync
