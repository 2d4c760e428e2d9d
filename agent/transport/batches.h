#pragma once

// What a trainer's node and a relay have in common as they answer a query.

#include <functional>
#include <optional>
#include <vector>

#include "agent/store/change_log.h"
#include "agent/store/frame_log.h"
#include "agent/transport/transport.h"

namespace weightsync::transport {

// Larger batches fall out of cache on their way to the socket, and smaller ones cost more calls.
inline constexpr int64_t kBatchBytes = 2 << 20;
inline constexpr int kBatchPieces = 256;

// A query's lists, with their pieces numbered through all of them.
class QueriedPieces {
 public:
  // Also checks that a Get has a held and a target fingerprint for each.
  static absl::StatusOr<QueriedPieces> Unpack(const pb::PieceQuery& query);

  const std::vector<PieceList>& lists() const { return lists_; }
  uint32_t size() const { return ends_.empty() ? 0 : ends_.back(); }
  // The piece's list, and its index there.
  std::pair<const PieceList*, uint32_t> Locate(uint32_t number) const;
  Piece operator[](uint32_t number) const;

  struct Wanted {
    uint32_t number;
    std::optional<uint64_t> held;
    std::optional<uint64_t> target;
  };
  // Of a Get: those that have not been answered yet.
  const std::vector<Wanted>& wanted() const { return wanted_; }

 private:
  std::vector<PieceList> lists_;
  std::vector<uint32_t> ends_;
  std::vector<Wanted> wanted_;
};

int64_t DeliveryBytes(const pb::Delivery& delivery);
void Deliver(std::span<const Frame> route, pb::Delivery& out);

// Fills a batch, and sends it when it is full.
class BatchWriter {
 public:
  explicit BatchWriter(const BatchHandler& handler) : handler_(handler) {}

  pb::PieceBatch& batch() { return batch_; }
  // Counts what has just been added to the batch.
  absl::Status Added(int64_t bytes);
  absl::Status Add(pb::Manifest manifest);
  // Even if it is empty. The next has the same version.
  absl::Status Send();
  // Sends what there is, or a heartbeat if one is due.
  absl::Status Flush();
  Time heartbeat() const { return heartbeat_; }

 private:
  const BatchHandler& handler_;
  pb::PieceBatch batch_;
  int64_t bytes_ = 0;
  Time heartbeat_ = Clock::now() + kHeartbeat;
};

// What a node has for its subscribers.
struct WatchedVersions {
  const store::ChangeLog& changes;
  // Fills `out` with the frames of a piece that the version changed, if they are to be had.
  std::function<void(const PieceList&, uint32_t index, uint64_t version, pb::Delivery& out)> frames;
  std::function<std::optional<pb::Manifest>(const PieceList&, uint64_t version)> manifest;
  // Is told, at least at each heartbeat, the newest version that is sent whole. An error ends the
  // watch.
  std::function<absl::Status(uint64_t sent)> check;
};

// Answers a Watch, whose lists these are.
absl::Status ServeWatch(const WatchedVersions& versions, const pb::PieceQuery& query,
                        const std::vector<const PieceList*>& lists, const Wait& wait,
                        const BatchHandler& handler);

}  // namespace weightsync::transport
