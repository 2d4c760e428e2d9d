#pragma once

#include <map>
#include <utility>

#include "common/spec.h"
#include "peer.pb.h"
#include "tests/simulation/model.h"
#include "tests/simulation/scheduler.h"

namespace weightsync::simulation {

inline constexpr char kSync[] = "sync";
inline constexpr Duration kTimeout = 2s;

// What has happened in a schedule, over all its coordinators. The judges write it and read it.
struct Chronicle {
  struct Committed {
    pb::CommitRecord record;
    Time opened;
  };
  // What a coordinator has just said. Faults wait for these, as most of the time nothing is at stake.
  enum class Cue { kFill, kCommit, kRound, kFinish };

  explicit Chronicle(uint64_t seed) : training(seed) {}

  Training training;
  Spec spec;  // The first.
  bool respecified = false;
  // By version and incarnation.
  std::map<std::pair<uint64_t, uint64_t>, Committed> commits;
  // Null if a version has been opened since, or the sync released.
  const Committed* standing = nullptr;
  // Whether there has been a fault anywhere but in an engine.
  bool shaken = false;
  // A coordinator may lack the highest version: it has moved, or an agent has lost its saved state.
  bool forgetful = false;
  std::map<uint64_t, Time> deaths;  // Of clients, by token.
  std::map<Cue, Signal> cues;
  std::string relay;  // The last that a round was given.
  Signal relay_named;
};

}  // namespace weightsync::simulation
