#pragma once

#include <string>
#include <vector>

#include "agent/gpu/gpu.h"
#include "peer.pb.h"

// Where a parcel's bytes lie in device memory.
namespace weightsync {

struct Stretch {
  int64_t offset;
  int64_t bytes;
};

// The parts of its cargo that a parcel uses. The rest may hold another sync's weights, and is never sent.
// Fails unless they lie in order within the first `capacity` bytes.
absl::StatusOr<std::vector<Stretch>> StowedStretches(const pb::Parcel& parcel, int64_t capacity);

// Fails unless `stowed` is a piece of that extent, within the cargo.
absl::StatusOr<ConstView> StowedView(const pb::Stowed& stowed, const Dims& extent, const Cargo& cargo);

View BytesIn(const Cargo& cargo, const Stretch& stretch);

// A parcel's frames, end to end.
class FrameTrain {
 public:
  explicit FrameTrain(std::vector<std::string*> frames);

  int64_t bytes() const { return bytes_; }
  // Between a stretch of the frames and the start of a cargo on `gpu`.
  absl::Status Upload(const Stretch& stretch, const Cargo& cargo, const Gpu& gpu) const;
  absl::Status Download(const Stretch& stretch, const Cargo& cargo, const Gpu& gpu) const;

 private:
  absl::Status Copy(const Stretch& stretch, const Cargo& cargo, const Gpu& gpu, bool up) const;

  std::vector<std::string*> frames_;
  int64_t bytes_ = 0;
};

std::vector<std::string*> FramesOf(pb::Parcel& parcel);

}  // namespace weightsync
