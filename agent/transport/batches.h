#pragma once

// What a trainer's node and a relay have in common as they answer a query.

#include <functional>
#include <optional>
#include <vector>

#include "agent/store/change_log.h"
#include "agent/store/frame_log.h"
#include "agent/transport/buffer_pool.h"
#include "agent/transport/pooled_message.h"
#include "agent/transport/transport.h"

namespace weightsync::transport {

inline constexpr int kBatchPieces = 1024;
// An answer that is shorter than this would not repay the making of a pool's buffer.
inline constexpr int64_t kLeastPooledBytes = 4 * kBufferBytes;

// A query's lists, with their pieces numbered through all of them.
class QueriedPieces {
 public:
  // Also checks that a Get has a held and a target fingerprint for each.
  static absl::StatusOr<QueriedPieces> Unpack(const pb::PieceQuery& query);

  const std::vector<PieceList>& lists() const { return lists_; }
  std::vector<const PieceList*> pointers() const;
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

// The most room that the lists' pieces take in batches, if each goes whole.
int64_t RoomFor(std::span<const PieceList* const> lists);

// A batch, with the one buffer that its frames lie in.
class BatchBuilder {
 public:
  // `most_bytes` is the room that all the query's pieces may take. Whole pieces of a long answer go in a
  // buffer of `pool`, unless that is null or has none.
  BatchBuilder(BufferPool* pool, int64_t most_bytes)
      : pool_(most_bytes >= kLeastPooledBytes ? pool : nullptr),
        capacity_(std::min(most_bytes, kBufferBytes)) {}

  pb::PieceBatch& batch() { return *batch_; }
  // Whether another delivery can have so many bytes of frames. If it is given more, the frames move.
  bool Fits(int64_t bytes) const;
  const Bytes& buffer() const { return buffer_; }

  void Add(std::span<const Frame> route, pb::Delivery& to);
  // Room for a whole frame, with its elements aligned for a rank to read or write.
  std::span<char> AddWhole(int64_t piece_bytes, pb::Delivery& to);
  // Takes the delivery's frames out.
  void Drop(pb::Delivery& delivery);
  // Takes out the last delivery too.
  void DropLast();
  // A Watch's frames name their own pieces, so the last delivery can join the one before it.
  void JoinLast();
  // Leaves it empty, but for its version.
  std::pair<std::shared_ptr<pb::PieceBatch>, Payload> Finish();

 private:
  // Zeroes the bytes that are skipped, as those are sent too.
  char* Place(int64_t offset, int64_t bytes, bool whole);
  void CloseHoles();

  BufferPool* const pool_;
  int64_t capacity_;
  std::shared_ptr<pb::PieceBatch> batch_ = NewPooledMessage<pb::PieceBatch>();
  Bytes buffer_;
  int64_t used_ = 0;
  int64_t joined_end_ = 0;  // Of the frames that JoinLast last saw.
  bool has_holes_ = false;
};

// Fills a batch, and sends it when it is full.
class BatchWriter {
 public:
  explicit BatchWriter(const BatchHandler& handler, BufferPool* pool = nullptr, int64_t most_bytes = 0)
      : handler_(handler), builder_(pool, most_bytes) {}

  BatchBuilder& builder() { return builder_; }
  pb::PieceBatch& batch() { return builder_.batch(); }
  // Sends the batch unless another delivery of so many bytes fits it.
  absl::Status MakeRoom(int64_t bytes) { return builder_.Fits(bytes) ? absl::OkStatus() : Send(); }
  absl::Status Add(pb::Manifest manifest);
  // Even if it is empty. The next has the same version.
  absl::Status Send();
  // Sends what there is, or a heartbeat if one is due.
  absl::Status Flush();
  Time heartbeat() const { return heartbeat_; }

 private:
  const BatchHandler& handler_;
  BatchBuilder builder_;
  int64_t manifest_bytes_ = 0;
  Time heartbeat_ = Clock::now() + kHeartbeat;
};

// What a node has for its subscribers.
struct WatchedVersions {
  const store::ChangeLog& changes;
  // Gives `out` the frame of a piece that the version changed, if that is to be had.
  std::function<void(const PieceList&, uint32_t index, uint64_t version, BatchBuilder&, pb::Delivery& out)>
      frames;
  std::function<std::optional<pb::Manifest>(const PieceList&, uint64_t version)> manifest;
  // Is told, at least at each heartbeat, the newest version that is sent whole. An error ends the
  // watch.
  std::function<absl::Status(uint64_t sent)> check;
  BufferPool* pool = nullptr;
  // False if no piece has a frame now, as when a version streams.
  std::function<bool()> has_frames = [] { return true; };
};

// Answers a Watch, whose lists these are.
absl::Status ServeWatch(const WatchedVersions& versions, const pb::PieceQuery& query,
                        const std::vector<const PieceList*>& lists, const Wait& wait,
                        const BatchHandler& handler);

}  // namespace weightsync::transport
