#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "agent/plan/piece.h"
#include "agent/store/frame_log.h"

namespace weightsync::store {

// A rollout node's copy of one piece. It has a fingerprint only while its bytes are known to have it.
// Its methods are told which piece it is, as a model has millions. Thread-safe.
class StoredPiece {
 public:
  StoredPiece(Bytes bytes, int64_t size) : bytes_(std::move(bytes)), size_(size) {}

  int64_t size() const { return size_; }
  std::optional<uint64_t> fingerprint() const {
    absl::ReaderMutexLock lock(&mutex_);
    return fingerprint_;
  }

  // Copies `from`, which has that fingerprint.
  void Adopt(const ConstView& from, uint64_t fingerprint);
  // Applies a checked route, unless it no longer holds what that starts from. If the result has another
  // fingerprint than the last frame says, it holds nothing afterwards.
  void Advance(const Piece& piece, const std::vector<Frame>& frames, const HostKernels& kernels);
  // A whole frame with its checksum, if it holds `target`.
  std::optional<Frame> Read(const Piece& piece, uint64_t target) const;
  // They may change at any time.
  const Bytes& bytes() const { return bytes_; }
  View view(const Piece& piece) const { return View::Dense(bytes_.get(), piece.width, piece.box.extent); }

 private:
  const Bytes bytes_;
  const int64_t size_;
  mutable absl::Mutex mutex_;
  std::optional<uint64_t> fingerprint_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::store
