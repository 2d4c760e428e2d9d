#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "agent/plan/piece.h"
#include "agent/store/frame_log.h"

namespace weightsync {

// A rollout node's copy of one piece. It has a fingerprint only while its bytes are known to have it.
// Thread-safe.
class StoredPiece {
 public:
  StoredPiece(Piece piece, int width, Bytes bytes)
      : piece_(std::move(piece)), width_(width), bytes_(std::move(bytes)) {}

  const Piece& piece() const { return piece_; }
  int width() const { return width_; }
  std::optional<uint64_t> fingerprint() const;

  // Copies `from`, which has that fingerprint.
  void Adopt(const ConstView& from, uint64_t fingerprint);
  // Applies a checked route, unless it no longer holds what that starts from. If the result has another
  // fingerprint than the last frame says, it holds nothing afterwards.
  void Advance(const std::vector<Frame>& frames, const HostKernels& kernels);
  // A whole frame, if it holds `target`.
  std::optional<Frame> Read(uint64_t target, Checksummed checksummed = Checksummed::kNo) const;
  // They may change at any time.
  const Bytes& bytes() const { return bytes_; }
  View view() const { return View::Dense(bytes_.get(), width_, piece_.box.extent); }

 private:
  const Piece piece_;
  const int width_;
  const Bytes bytes_;
  mutable absl::Mutex mutex_;
  std::optional<uint64_t> fingerprint_ ABSL_GUARDED_BY(mutex_);
};

// By piece id. Each piece lasts as long as some set has it.
using PieceSet = absl::flat_hash_map<uint64_t, std::shared_ptr<StoredPiece>>;

}  // namespace weightsync
