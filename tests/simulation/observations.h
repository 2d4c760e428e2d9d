#pragma once

#include <map>
#include <set>
#include <utility>

#include "common/spec.h"
#include "peer.pb.h"
#include "tests/simulation/model.h"
#include "tests/simulation/scheduler.h"
#include "tests/simulation/settings.h"

namespace weightsync::simulation {

// What has happened in a schedule, over all its coordinators. The judges and the faults share it.
struct Observations {
  struct Committed {
    pb::CommitRecord record;
    Time opened;
  };
  // What a coordinator has just said. Most faults wait for one of these, as an idle sync has little to break.
  enum class Trigger { kFill, kCommit, kRound, kFinish };

  Observations(uint64_t seed, Spec first_spec) : spec(std::move(first_spec)), training(seed, lora()) {}

  bool lora() const { return spec.lora == Spec::Lora::kAdapter; }

  // The first spec. Later ones have the same verifyEvery and lora.mode.
  const Spec spec;
  bool spec_changed = false;
  bool host_copy_forbidden = false;  // Some spec has had keepBase: Never.
  Training training;
  // By version and incarnation.
  std::map<std::pair<uint64_t, uint64_t>, Committed> commits;
  // Null if a version has been opened since, or the sync released.
  const Committed* last_commit = nullptr;
  // There has been no memory limit, and no fault outside an engine.
  bool only_engine_faults = true;
  // A coordinator may lack the highest version: it has moved, or an agent has lost its saved state.
  bool may_reuse_versions = false;
  std::set<std::string> loader_fills;  // The replicas in which a rank has had Target::kLoaderFills.
  std::map<uint64_t, Time> deaths;     // Of clients, by token.
  std::map<Trigger, Signal> triggers;
  std::string relay;  // Of the last node that began a round and has one.
  Signal relay_named;
};

}  // namespace weightsync::simulation
