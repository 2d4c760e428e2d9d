#pragma once

#include "agent/update/piece_writer.h"

namespace weightsync::update {

// Brings one engine rank's memory to a version. What is sent follows from what is held: nothing for a
// piece that has the target's fingerprint, deltas where they lead there, and otherwise the whole piece.
// Used from the rank's thread.
class EngineUpdater {
 public:
  EngineUpdater(const EngineServices& services, audit::Engine& engine)
      : context_{services, engine, table_, targets_, decoded_} {}

  // Zero if it has no plan.
  uint64_t plan_key() const { return plan_key_; }
  void DropPlan();
  absl::Status Replan(const pb::EnginePlan& plan, uint64_t key);

  // Does what it can for a round on `version` without touching the engine: learns the targets, and checks and
  // decodes the deltas as they arrive. It may be cut short, and then goes on from there.
  void Prepare(VersionId version, const Wait& wait);
  void DropPrepared();
  absl::StatusOr<pb::Applied> Run(const Round& round);
  // Whether the engine holds something else than the frozen weights of the round's version.
  absl::StatusOr<bool> LacksFrozen(const Round& round);

  const PieceTable& table() const { return table_; }
  // The version that the targets are of, or zero; and one of them.
  VersionId described() const { return described_; }
  uint64_t target(uint32_t piece) const { return targets_.fingerprints[piece].value_or(0); }
  // For the version that it has just reached.
  pb::RankDigest Digest(const pb::Outcome& outcome) const;

 private:
  // How far Prepare has come.
  struct Prepared {
    VersionId version;
    std::vector<distribute::ManifestRequest> manifests;  // By part of the table.
    uint32_t decoded = 0;                                // Pieces.
  };

  Search SearchFor(const Round& round) const;
  // Into `prepared_`.
  absl::Status FindManifests(Search& search);
  // False if no node can tell the targets.
  absl::StatusOr<bool> Describe(const Round& round);
  absl::Status CheckTwins() const;
  absl::Status Survey(const Wait& wait, bool all);
  // Marks and returns the pieces whose fingerprints are not their targets.
  absl::StatusOr<std::vector<uint32_t>> FindDamage(const Round& round, std::span<const uint32_t> pieces);
  // Sends the damaged ones among `pieces` again.
  absl::Status Repair(const Round& round, PieceWriter& writer, std::span<const uint32_t> pieces);
  // Passes the loader's tensors to it in batches, each verified first.
  absl::Status Load(const Round& round, PieceWriter& writer);

  const PieceWriter::Context context_;
  Distribution& node_ = context_.node;
  audit::Engine& engine_ = context_.engine;
  uint64_t plan_key_ = 0;
  PieceTable table_;
  Targets targets_;
  VersionId described_;
  pb::RankDigest blank_digest_;
  Prepared prepared_;
  DecodedDeltas decoded_{node_.account, engine_.memory.name};
  StoreSource store_{context_.server, node_.peers.self()};
};

}  // namespace weightsync::update
