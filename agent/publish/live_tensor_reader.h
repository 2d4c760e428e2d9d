#pragma once

#include <map>

#include "agent/store/store.h"
#include "agent/transport/transport.h"
#include "agent/window/rank_memory.h"

namespace weightsync::publish {

// Reads from a trainer's ranks. One that is not inside a call reads nothing, which is no error here.
// Used from one thread. What it is given to run, must not block.
class LiveTensorReader {
 public:
  using FindRank = std::function<std::optional<RankMemory>(uint64_t member)>;

  LiveTensorReader(FindRank find_rank, const Wait& wait) : find_rank_(std::move(find_rank)), wait_(wait) {}

  // Through the rank's host window.
  void Read(const StoredBlock& block, const Box& box, uint64_t salt,
            std::function<void(const Contents&)> use);
  // Straight into memory that the rank can write. `fingerprint` is set once that is done.
  void ReadInto(const StoredBlock& block, const Piece& piece, const store::Loan& into,
                std::optional<uint64_t>& fingerprint);

  // Lets Stage fill a buffer of up to `capacity` bytes.
  void AllowBuffer(int64_t capacity) { capacity_ = capacity; }
  // Is told a staged piece's fingerprint, and where it lies.
  using StagedUse = std::function<void(uint64_t, const pb::DevicePiece&)>;
  // Into the buffer: through the rank's device window, or from an arena that `gpu` pins. False if the piece
  // must be read instead.
  bool Stage(const StoredBlock& block, const Piece& piece, StagedUse use);
  bool Stage(Gpu& gpu, const store::Loan& loan, const Piece& piece, StagedUse use);
  const DeviceBuffer& buffer() const { return buffer_; }
  // Whether another block might not fit.
  bool full() const { return buffer_ != nullptr && used_ + kBlockBytes > capacity_; }
  // Why a GPU gave no buffer.
  const absl::Status& refusal() const { return refusal_; }

  void Start();
  // Fails only if a GPU has. What was read must then be read again.
  absl::Status Finish();

 private:
  // The pass to the block's rank, and `box` as a region of that rank.
  std::optional<std::pair<Pass*, window::Region>> Reach(const StoredBlock& block, const Box& box);
  // The next place in the buffer for that many bytes, if it has one.
  std::optional<pb::DevicePiece> Reserve(Gpu& gpu, int64_t bytes);
  absl::Status Upload();

  const FindRank find_rank_;
  const Wait& wait_;
  int64_t capacity_ = 0;
  int64_t used_ = 0;
  DeviceBuffer buffer_;
  absl::Status refusal_;
  // What is to be copied from arenas.
  Gpu* uploader_ = nullptr;
  std::vector<kernels::Move> moves_;
  std::vector<kernels::Keyed> moved_;
  std::vector<std::function<void(uint64_t)>> uses_;
  std::map<uint64_t, RankMemory> ranks_;
  std::map<uint64_t, Pass> passes_;
};

}  // namespace weightsync::publish
