#include "agent/sync/decoded_deltas.h"

#include <algorithm>

#include "agent/executor/list.h"
#include "agent/sync/apply.h"

namespace weightsync {
namespace {

// An engine that lags further has them decoded anew at each version, and may skip more yet.
constexpr size_t kLongestRoute = 4;
// Arenas grow with what is held: little is granted and not used, and large ones get huge pages.
constexpr int64_t kLeastArenaBytes = 64 << 10;
constexpr int64_t kLargestArenaBytes = 16 << 20;
constexpr int64_t kShareOfHeld = 4;
// The frames of the next version evict nothing, so they are left room.
constexpr int64_t kShareOfHeadroom = 2;

}  // namespace

void DecodedDeltas::Reset(size_t pieces) {
  absl::MutexLock lock(&mutex_);
  carver_.reset();
  routes_.clear();
  routes_.resize(pieces);
}

bool DecodedDeltas::Add(size_t piece, std::vector<Frame> route) {
  const auto whole = [](const Frame& frame) { return frame.header.encoding == Encoding::kWhole; };
  if (route.size() > kLongestRoute || std::ranges::any_of(route, whole)) return true;
  absl::MutexLock lock(&mutex_);
  if (piece >= routes_.size()) return false;
  if (!carver_) carver_.emplace(account_, Tag::kStaging, owner_);
  Carver& carver = *carver_;
  for (Frame& frame : route) {
    const int64_t bytes = list::ChangesBytes(frame.header.count, frame.header.width);
    const int64_t arena =
        std::clamp(std::max(carver.mapped() / kShareOfHeld, 4 * bytes), kLeastArenaBytes, kLargestArenaBytes);
    if (!carver.Fits(bytes) &&
        kShareOfHeadroom * (carver.mapped() + arena) > account_.ledger.Headroom(account_.sync))
      return false;
    absl::StatusOr<Bytes> room = carver.Allocate(bytes, arena);
    if (!room.ok()) return false;
    // The update finds a malformed frame again, and deals with it.
    if (!LayPatch(frame, 0, frame.header.count, room->get()).ok()) return true;
    frame.decoded = *std::move(room);
  }
  routes_[piece] = std::move(route);
  return true;
}

std::vector<Frame> DecodedDeltas::Take(size_t piece) {
  absl::MutexLock lock(&mutex_);
  return piece < routes_.size() ? std::move(routes_[piece]) : std::vector<Frame>();
}

int64_t DecodedDeltas::evictable_bytes() const {
  absl::MutexLock lock(&mutex_);
  return carver_ ? carver_->mapped() : 0;
}

bool DecodedDeltas::EvictOldest() {
  absl::MutexLock lock(&mutex_);
  routes_.clear();
  const bool held = carver_.has_value();
  carver_.reset();
  return held;
}

}  // namespace weightsync
