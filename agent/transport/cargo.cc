#include "agent/transport/cargo.h"

#include <algorithm>

#include "common/status.h"

namespace weightsync {
namespace {

bool LiesWithin(const pb::Stowed& stowed, int64_t begin, int64_t end) {
  return stowed.offset() >= begin && stowed.bytes() > 0 && stowed.bytes() <= end - stowed.offset();
}

absl::Status Misplaced() { return CheckError("a piece is not where its parcel says."); }

}  // namespace

absl::StatusOr<std::vector<Stretch>> StowedStretches(const pb::Parcel& parcel, int64_t capacity) {
  std::vector<Stretch> stretches;
  int64_t end = 0;
  for (const pb::Delivery& delivery : parcel.deliveries()) {
    if (!delivery.has_stowed()) continue;
    const pb::Stowed& stowed = delivery.stowed();
    if (!LiesWithin(stowed, end, capacity)) return Misplaced();
    if (stretches.empty() || stowed.offset() > end) stretches.push_back({stowed.offset(), 0});
    stretches.back().bytes += stowed.bytes();
    end = stowed.offset() + stowed.bytes();
  }
  return stretches;
}

absl::StatusOr<ConstView> StowedView(const pb::Stowed& stowed, const Dims& extent, const Cargo& cargo) {
  if (cargo == nullptr || !LiesWithin(stowed, 0, cargo->bytes())) return Misplaced();
  for (int width : {1, 2, 4, 8}) {
    if (stowed.bytes() == width * Product(extent))
      return ConstView::Dense(cargo->data() + stowed.offset(), width, extent, &cargo->device());
  }
  return Misplaced();
}

View BytesIn(const Cargo& cargo, const Stretch& stretch) {
  return View::Dense(cargo->data() + stretch.offset, 1, {stretch.bytes}, &cargo->device());
}

FrameTrain::FrameTrain(std::vector<std::string*> frames) : frames_(std::move(frames)) {
  for (const std::string* frame : frames_) bytes_ += std::ssize(*frame);
}

absl::Status FrameTrain::Upload(const Stretch& stretch, const Cargo& cargo, const Gpu& gpu) const {
  return Copy(stretch, cargo, gpu, /*up=*/true);
}

absl::Status FrameTrain::Download(const Stretch& stretch, const Cargo& cargo, const Gpu& gpu) const {
  return Copy(stretch, cargo, gpu, /*up=*/false);
}

absl::Status FrameTrain::Copy(const Stretch& stretch, const Cargo& cargo, const Gpu& gpu, bool up) const {
  std::vector<Move> moves;
  int64_t start = 0;
  for (std::string* frame : frames_) {
    const int64_t first = std::max(start, stretch.offset);
    const int64_t bytes = std::min(start + std::ssize(*frame), stretch.offset + stretch.bytes) - first;
    if (bytes > 0) {
      const auto host =
          View::Dense(reinterpret_cast<std::byte*>(frame->data()) + (first - start), 1, {bytes});
      const View device = BytesIn(cargo, {first - stretch.offset, bytes});
      moves.push_back(up ? Move{device, host.AsConst()} : Move{host, device.AsConst()});
    }
    start += std::ssize(*frame);
  }
  gpu.kernels().CopyAll(moves);
  return gpu.kernels().status();
}

std::vector<std::string*> FramesOf(pb::Parcel& parcel) {
  std::vector<std::string*> frames;
  for (pb::Delivery& delivery : *parcel.mutable_deliveries()) {
    for (std::string& frame : *delivery.mutable_frames()) frames.push_back(&frame);
  }
  return frames;
}

}  // namespace weightsync
