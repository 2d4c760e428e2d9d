#include "agent/update/decoded_deltas.h"

#include "agent/executor/list.h"
#include "agent/update/write_steps.h"
#include "common/status.h"

namespace weightsync::update {

// An engine that lags further has them decoded anew at each version, and may skip more yet.
constexpr size_t kLongestRoute = 4;
// The frames of the next version evict nothing, so they are left room.
constexpr int64_t kShareOfHeadroom = 2;

void DecodedDeltas::Reset(size_t pieces) {
  absl::MutexLock lock(&mutex_);
  carver_.reset();
  routes_ = decltype(routes_)();
  pieces_ = pieces;
  index_.Set(frames_ = 0).IgnoreError();
}

bool DecodedDeltas::Add(size_t piece, std::vector<Frame> route) {
  const auto whole = [](const Frame& frame) { return frame.header.encoding == delta::Encoding::kWhole; };
  if (route.size() > kLongestRoute || std::ranges::any_of(route, whole)) return true;
  absl::MutexLock lock(&mutex_);
  frames_ += std::ssize(route);
  if (piece >= pieces_ ||
      !index_.Set(static_cast<int64_t>(pieces_ * sizeof(std::vector<Frame>) + frames_ * sizeof(Frame))).ok())
    return false;
  memory::Carver& carver = carver_ ? *carver_ : carver_.emplace(account_, Tag::kStaging, owner_);
  for (Frame& frame : route) {
    const int64_t bytes = list::ChangesBytes(frame.header.count, frame.header.width);
    if (!carver.Fits(bytes) && kShareOfHeadroom * (carver.mapped() + bytes) > account_.Headroom())
      return false;
    absl::StatusOr<Bytes> room = carver.Allocate(bytes);
    if (!room.ok()) return false;
    // The update finds a malformed frame again, and deals with it.
    if (!LayPatch(frame, 0, frame.header.count, room->get()).ok()) return true;
    frame.decoded = *std::move(room);
  }
  routes_.resize(pieces_);
  routes_[piece] = std::move(route);
  return true;
}

absl::Status DecodedDeltas::Get(Search&, Requests requests, Handler handler) {
  for (PieceRequest* request : requests) {
    absl::ReleasableMutexLock lock(&mutex_);
    if (request->number >= routes_.size()) break;
    std::vector<Frame> route = std::move(routes_[request->number]);
    lock.Release();
    if (!route.empty()) RETURN_IF_ERROR(handler(*request, {std::move(route)}));
  }
  return absl::OkStatus();
}

int64_t DecodedDeltas::EvictableBytes(Need) const {
  absl::MutexLock lock(&mutex_);
  return (carver_ ? carver_->mapped() : 0) + index_.granted();
}

bool DecodedDeltas::Evict(Need need) {
  const bool held = EvictableBytes(need) > 0;
  Reset(0);
  return held;
}

}  // namespace weightsync::update
