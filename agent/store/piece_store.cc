#include "agent/store/piece_store.h"

#include <cstring>

#include "agent/kernels/runs.h"

namespace weightsync {

std::optional<uint64_t> StoredPiece::fingerprint() const {
  absl::ReaderMutexLock lock(&mutex_);
  return fingerprint_;
}

void StoredPiece::Adopt(const ConstView& from, uint64_t fingerprint) {
  absl::MutexLock lock(&mutex_);
  CopyRuns(view(), from);
  fingerprint_ = fingerprint;
}

void StoredPiece::Advance(const std::vector<Frame>& frames, const HostKernels& kernels) {
  thread_local Changes changes;
  absl::MutexLock lock(&mutex_);
  if (frames.empty()) return;
  const FrameHeader& first = frames.front().header;
  if (first.encoding != Encoding::kWhole && fingerprint_ != first.label.base) return;
  fingerprint_.reset();
  for (const Frame& frame : frames) {
    if (frame.header.encoding == Encoding::kWhole) {
      const std::string_view payload = WholePayload(frame.bytes);
      std::memcpy(bytes_.get(), payload.data(), payload.size());
    } else if (DecodeSparse(frame.header, frame.bytes, changes).ok()) {
      kernels.Patch(view(), changes, DirectionOf(frame.header.encoding));
    }
  }
  const uint64_t result = frames.back().header.label.result;
  if (kernels.Fingerprint(view().AsConst(), piece_.box.offset, piece_.salt) == result) fingerprint_ = result;
}

std::optional<Frame> StoredPiece::Read(uint64_t target, Checksummed checksummed) const {
  absl::ReaderMutexLock lock(&mutex_);
  if (fingerprint_ != target) return std::nullopt;
  return WholeFrame({piece_.id, 0, target}, view().AsConst(), checksummed);
}

}  // namespace weightsync
