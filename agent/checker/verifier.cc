#include "agent/checker/verifier.h"

namespace weightsync {

void Verifier::Age() {
  for (Entry& entry : entries_) entry.proven = false;
}

Step Verifier::Read(size_t index, const Piece& piece, const Region& region) {
  entries_[index] = {};
  return {pb::Batch::FILL, region, 0,
          [this, index, &piece, width = region.dtype.width](const std::byte* slot) {
            const auto view = ConstView::Dense(slot, width, piece.box.extent);
            entries_[index] = {kernels_.Fingerprint(view, piece.box.offset, piece.salt), true};
            return absl::OkStatus();
          }};
}

}  // namespace weightsync
