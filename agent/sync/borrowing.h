#pragma once

#include <map>

#include "agent/store/store.h"
#include "agent/sync/loan.h"
#include "agent/sync/port.h"
#include "agent/transport/transport.h"

namespace weightsync {

// Reads from a trainer's ranks. One that is not inside a call reads nothing, which is no error here.
// Used from one thread. What it is given to run, must not block.
class Borrowing {
 public:
  using FindPort = std::function<std::optional<Port>(uint64_t member)>;

  Borrowing(FindPort find_port, const Wait& wait) : find_port_(std::move(find_port)), wait_(wait) {}

  // Through the rank's host window.
  void Read(const StoredBlock& block, const Box& box, uint64_t salt,
            std::function<void(const Contents&)> use);
  // Straight into memory that the rank can write. `fingerprint` is set once that is done.
  void ReadInto(const StoredBlock& block, const Piece& piece, const Loan& into,
                std::optional<uint64_t>& fingerprint);

  // Lets Stow fill a cargo of up to `capacity` bytes.
  void AllowCargo(int64_t capacity) { capacity_ = capacity; }
  // Is told a stowed piece's fingerprint, and where it lies.
  using StowedUse = std::function<void(uint64_t, const pb::Stowed&)>;
  // Into the cargo: through the rank's device window, or from an arena that `gpu` pins. False if the piece
  // must be read instead.
  bool Stow(const StoredBlock& block, const Piece& piece, StowedUse use);
  bool Stow(Gpu& gpu, const Loan& loan, const Piece& piece, StowedUse use);
  const Cargo& cargo() const { return cargo_; }
  // Whether another block might not fit.
  bool laden() const { return cargo_ != nullptr && stowed_ + kBlockBytes > capacity_; }
  // Why a GPU gave no cargo.
  const absl::Status& refusal() const { return refusal_; }

  void Start();
  // Fails only if a GPU has. What was borrowed must then be borrowed again.
  absl::Status Finish();

 private:
  // The pass to the block's rank, and `box` as a region of that rank.
  std::optional<std::pair<Pass*, Region>> Reach(const StoredBlock& block, const Box& box);
  // The next place in the cargo for that many bytes, if it has one.
  std::optional<pb::Stowed> Reserve(Gpu& gpu, int64_t bytes);
  absl::Status Upload();

  const FindPort find_port_;
  const Wait& wait_;
  int64_t capacity_ = 0;
  int64_t stowed_ = 0;
  Cargo cargo_;
  absl::Status refusal_;
  // What is to be copied from arenas.
  Gpu* uploader_ = nullptr;
  std::vector<Move> moves_;
  std::vector<Keyed> moved_;
  std::vector<std::function<void(uint64_t)>> uses_;
  std::map<uint64_t, Port> ports_;
  std::map<uint64_t, Pass> passes_;
};

}  // namespace weightsync
