#include "agent/store/stored_piece.h"

#include <cstring>

#include "agent/kernels/runs.h"

namespace weightsync::store {

void StoredPiece::Adopt(const ConstView& from, uint64_t fingerprint) {
  absl::MutexLock lock(&mutex_);
  kernels::CopyRuns(View::Dense(bytes_.get(), from.width, from.extent), from);
  fingerprint_ = fingerprint;
}

void StoredPiece::Advance(const Piece& piece, const std::vector<Frame>& frames, const HostKernels& kernels) {
  thread_local kernels::Changes changes;
  absl::MutexLock lock(&mutex_);
  if (frames.empty()) return;
  const delta::FrameHeader& first = frames.front().header;
  if (first.encoding != delta::Encoding::kWhole && fingerprint_ != first.label.from) return;
  fingerprint_.reset();
  for (const Frame& frame : frames) {
    if (frame.header.encoding == delta::Encoding::kWhole) {
      const std::string_view payload = delta::WholePayload(frame.bytes);
      std::memcpy(bytes_.get(), payload.data(), payload.size());
    } else if (delta::DecodeSparse(frame.header, frame.bytes, changes).ok()) {
      kernels.Patch(view(piece), changes, delta::DirectionOf(frame.header.encoding));
    }
  }
  const uint64_t result = frames.back().header.label.result;
  if (kernels.Fingerprint(view(piece).AsConst(), piece.box.offset, piece.salt) == result)
    fingerprint_ = result;
}

std::optional<Frame> StoredPiece::Read(const Piece& piece, uint64_t target) const {
  absl::ReaderMutexLock lock(&mutex_);
  if (fingerprint_ != target) return std::nullopt;
  return WholeFrame({piece.id, 0, target}, view(piece).AsConst(), delta::Checksummed::kYes);
}

}  // namespace weightsync::store
