#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "agent/delta/frame.h"
#include "agent/device/device.h"
#include "agent/memory/arena.h"
#include "agent/plan/piece_list.h"

namespace weightsync::store {

// The most versions that a node keeps deltas of, for replicas that lag.
inline constexpr size_t kMaxHeldVersions = 64;

// A frame that passed CheckFrame.
struct Frame {
  int64_t size() const {
    return on_device.data != nullptr ? header.elements * header.width : std::ssize(bytes);
  }

  delta::FrameHeader header;
  std::string_view bytes;
  std::shared_ptr<const void> owner;  // Keeps `bytes` or `on_device` valid.
  device::Place on_device = {};       // In place of `bytes`: a whole piece on a GPU, on its way to a rank.
  Bytes decoded;                      // Null, or its changes as a rank takes them.
};

// A whole piece in an arena that ranks map, so that they can take it from there. No lock is held meanwhile,
// and it may be overwritten. So it counts only once what has landed is seen to have its fingerprint.
struct Loan {
  ConstView view;
  Bytes arena;
  bool delta = false;  // So much has changed that the whole piece counts as one.
};

Frame WholeFrame(const delta::FrameLabel& label, const ConstView& piece,
                 delta::Checksummed checksummed = delta::Checksummed::kNo);

int64_t SizeOf(std::span<const Frame> route);

// Whether the frames are the piece's, and lead without a gap from `held` to `target`.
absl::Status CheckRoute(std::span<const Frame> route, const PieceList& list, uint32_t index,
                        std::optional<uint64_t> held, uint64_t target);

// The frames that a node holds. They are looked up by the fingerprints they join, never by order of
// arrival, so one that comes twice or late does no harm. Thread-safe.
class FrameLog final : public memory::Evictable {
 public:
  FrameLog(const Account& account, std::string owner)
      : account_(account.For(Need::kCache)),
        owner_(std::move(owner)),
        offer_(account.ledger.Offer(account.sync, *this)) {}

  // Older versions are evicted once the log holds more than this. The newest never is.
  void SetCapacity(int64_t bytes);

  // Copies the frame in. If the ledger refuses, evicts older versions before it fails.
  absl::Status Add(uint64_t version, const delta::FrameHeader& header, std::string_view bytes);

  // The fewest frames that lead a piece from one fingerprint to another, by deltas alone if that is
  // possible. With no `from`, the route starts with a whole frame.
  std::optional<std::vector<Frame>> Route(uint64_t piece, std::optional<uint64_t> from, uint64_t to) const;

  // Route, for a fetch. What is asked for whole may be a repair, which must not replay a delta.
  std::optional<std::vector<Frame>> Replay(uint64_t piece, std::optional<uint64_t> from, uint64_t to) const;

  std::optional<Frame> Find(uint64_t version, uint64_t piece) const;

  bool empty() const {
    absl::ReaderMutexLock lock(&mutex_);
    return versions_.empty();
  }

  void DropThrough(uint64_t version);
  // The ledger may not evict this version or a newer one.
  void Protect(uint64_t version) { protected_ = version; }

  int64_t EvictableBytes(Need) const override;
  bool Evict(Need) override;

 private:
  // Small, as a model of many tensors has hundreds of thousands. The header is read from the bytes.
  struct Held {
    Frame ToFrame() const;

    Bytes bytes;
    int64_t size;
  };
  struct Version {
    memory::Carver carver;
    memory::Charge index;
    int64_t bytes = 0;
    absl::flat_hash_map<uint64_t, Held> frames;  // By piece.
  };

  absl::StatusOr<Bytes> Reserve(uint64_t version, int64_t bytes);
  void DropOldest() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Account account_;
  const std::string owner_;
  mutable absl::Mutex mutex_;
  std::map<uint64_t, Version> versions_ ABSL_GUARDED_BY(mutex_);
  int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t last_count_ ABSL_GUARDED_BY(mutex_) = 0;  // Of the frames of the last version that was dropped.
  int64_t capacity_ ABSL_GUARDED_BY(mutex_) = INT64_MAX;
  std::atomic<uint64_t> protected_ = UINT64_MAX;
  const std::shared_ptr<const void> offer_;  // Last, so that it is withdrawn first.
};

}  // namespace weightsync::store

namespace weightsync {
using store::Frame;
}  // namespace weightsync
