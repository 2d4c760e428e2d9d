#include "agent/transport/transport.h"

#include <list>

#include "common/status.h"
#include "common/thread.h"

namespace weightsync::transport {
namespace {

// Peer::Read on a thread. Each batch waits there until the reader has had it, as it would in a plain call.
class ThreadedStream final : public Stream {
 public:
  ThreadedStream(Peer& peer, const pb::PieceQuery& query, Gpu* gpu, Time deadline,
                 std::shared_ptr<StreamGroup> group)
      : group_(std::move(group)) {
    absl::StatusOr<std::jthread> thread = StartThread("a query", [this, &peer, &query, gpu, deadline] {
      End(peer.Read(query, gpu, {deadline, stop_}, std::bind_front(&ThreadedStream::Offer, this)));
    });
    thread.ok() ? void(thread_ = *std::move(thread)) : End(thread.status());
  }
  ~ThreadedStream() override {
    stop_.Raise(ReceiverGone());
    absl::MutexLock lock(&mutex_);
    dropped_ = true;
  }

  std::optional<absl::Status> Poll(const BatchHandler& handler) override {
    absl::ReleasableMutexLock lock(&mutex_);
    if (batch_ == nullptr) return ended_;
    pb::PieceBatch& batch = *batch_;
    const Payload& payload = *payload_;
    lock.Release();
    RETURN_IF_ERROR(handler(std::move(batch), payload));
    absl::MutexLock taken(&mutex_);
    batch_ = nullptr;
    return std::nullopt;
  }

 private:
  absl::Status Offer(pb::PieceBatch&& batch, const Payload& payload) {
    absl::MutexLock lock(&mutex_);
    batch_ = &batch;
    payload_ = &payload;
    group_->Wake();
    Await(mutex_, [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return batch_ == nullptr || dropped_; });
    return dropped_ ? ReceiverGone() : absl::OkStatus();
  }

  void End(const absl::Status& status) {
    absl::MutexLock lock(&mutex_);
    ended_ = status;
    group_->Wake();
  }

  const std::shared_ptr<StreamGroup> group_;
  Interrupt stop_;
  absl::Mutex mutex_;
  pb::PieceBatch* batch_ ABSL_GUARDED_BY(mutex_) = nullptr;
  const Payload* payload_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool dropped_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<absl::Status> ended_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;  // Last, as it uses the rest.
};

struct OpenStream {
  std::unique_ptr<Stream> stream;
  const BatchHandler& handler;
  absl::Status& status;
};

void PollAll(std::list<OpenStream> open, StreamGroup& group, const Wait& wait) {
  const Interrupt::Watch watch(wait.interrupt, [&](const absl::Status&) { group.Wake(); });
  while (true) {
    open.remove_if([&](const OpenStream& each) {
      const absl::Status interrupted = wait.interrupt.status();
      const std::optional<absl::Status> ended =
          interrupted.ok() ? each.stream->Poll(each.handler) : interrupted;
      if (ended) each.status = *ended;
      return ended.has_value();
    });
    if (open.empty()) return;
    group.Sleep(Clock::now() + kHeartbeat);
  }
}

}  // namespace

void StreamGroup::Wake(Time when) {
  absl::MutexLock lock(&mutex_);
  due_ = std::min(due_, when);
}

void StreamGroup::Sleep(Time until) {
  absl::MutexLock lock(&mutex_);
  for (Time seen = due_; Clock::now() < std::min(seen, until); seen = due_)
    AwaitUntil(mutex_, std::min(seen, until),
               [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return due_ != seen; });
  due_ = Time::max();
}

std::unique_ptr<Stream> Peer::Open(const pb::PieceQuery& query, Gpu* gpu, Time deadline,
                                   const std::shared_ptr<StreamGroup>& group) {
  return std::make_unique<ThreadedStream>(*this, query, gpu, deadline, group);
}

void ReadAll(std::span<Reading> readings, Gpu* gpu, const Wait& wait) {
  if (readings.size() == 1) {
    Reading& only = readings.front();
    only.status = only.peer->Read(only.query, gpu, wait, only.handler);
    return;
  }
  const auto group = std::make_shared<StreamGroup>();
  std::list<OpenStream> open;
  for (Reading& each : readings)
    open.push_back({each.peer->Open(each.query, gpu, wait.deadline, group), each.handler, each.status});
  PollAll(std::move(open), *group, wait);
}

absl::Status ReadByOpening(Peer& peer, const pb::PieceQuery& query, Gpu* gpu, const Wait& wait,
                           const BatchHandler& handler) {
  absl::Status status;
  const auto group = std::make_shared<StreamGroup>();
  std::list<OpenStream> open;
  open.push_back({peer.Open(query, gpu, wait.deadline, group), handler, status});
  PollAll(std::move(open), *group, wait);
  return status;
}

}  // namespace weightsync::transport
