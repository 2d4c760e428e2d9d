#pragma once

#include <atomic>
#include <deque>

#include "agent/transport/batches.h"
#include "agent/transport/receiver_session.h"

namespace weightsync::transport {

// One query on one session. It gives each announced batch a buffer, keeps the link's window full, and hands
// the batches over in order. Dropping it before its end closes the session. For the thread that reads
// `group`.
class Download {
 public:
  // `query` outlives it.
  Download(std::shared_ptr<ReceiverSession> session, const pb::PieceQuery& query, Time deadline,
           std::shared_ptr<StreamGroup> group);
  ~Download();

  const std::shared_ptr<ReceiverSession>& session() const { return session_; }
  // As Stream::Poll. The handler's error ends it as ANSWERED.
  std::optional<Outcome> Poll(const BatchHandler& handler);
  // Whether it has ended so that the session can take another query.
  bool reusable() const { return reusable_; }

 private:
  struct Announced {
    std::shared_ptr<pb::ToReceiver> message;
    Payload payload;
    bool on_heap = false;
    std::shared_ptr<std::atomic<bool>> arrived;  // Null until it is posted.
  };

  absl::Status PostAll(const std::shared_ptr<Link>& link);
  // False if it must wait for a buffer.
  absl::StatusOr<bool> Post(Announced& next, const std::shared_ptr<Link>& link);
  absl::StatusOr<Bytes> TakeHostBuffer(int64_t bytes, bool& on_heap) const;
  absl::StatusOr<DeviceBuffer> TakeDeviceBuffer(Gpu& gpu);
  std::optional<Outcome> HandOver(const ReceiverSession::State& state, const BatchHandler& handler);
  void Forget(const Announced& announced) const;
  // What a GPU has carried has no other check before an engine takes it.
  absl::Status CheckOnGpu(const pb::PieceBatch& batch, const Payload& payload);
  absl::Status CheckPatience(const ReceiverSession::State& state) const;
  Outcome Break(const absl::Status& cause) const;

  const std::shared_ptr<ReceiverSession> session_;
  const pb::PieceQuery& query_;
  const Time deadline_;
  const std::shared_ptr<StreamGroup> group_;
  const Capabilities capabilities_ = session_->capabilities().value_or(Capabilities());
  std::deque<Announced> announced_;
  int posted_ = 0;               // Of those, the ones with bytes.
  Time progressed_;              // When the first of them began to be awaited.
  std::optional<Time> starved_;  // Since when the GPU has had no buffer for the group.
  std::shared_ptr<Gpu> gpu_;
  std::optional<QueriedPieces> asked_;
  int64_t taken_bytes_ = 0;
  bool reusable_ = false;
};

}  // namespace weightsync::transport
