#include "agent/checker/verifier.h"

namespace weightsync {

void Verifier::Age() {
  for (Entry& entry : entries_) entry.proven = false;
}

Step Verifier::Read(size_t index, const Piece& piece, const Region& region) {
  Forget(index);
  return Step::Fingerprint(region, {piece.box.offset, piece.salt}, [this, index](const Contents& contents) {
    entries_[index] = {contents.fingerprint, true};
    return absl::OkStatus();
  });
}

}  // namespace weightsync
