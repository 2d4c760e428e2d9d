#pragma once

#include <deque>
#include <memory>
#include <string>
#include <thread>

#include "agent/transport/link.h"
#include "agent/transport/rdma/endpoints.h"
#include "agent/transport/rdma/mailbox.h"
#include "rdma.pb.h"

namespace weightsync::transport::rdma {

// What the two ends of a link have in common: an owner, moves that finish in order, and one way to end.
//
// It belongs to the progress thread, except where a method says otherwise. Calling or dropping an owner or a
// `done` may destroy the sync, and the thread's own state with it. So both happen only in tasks of their own.
class LinkEnd : public std::enable_shared_from_this<LinkEnd> {
 public:
  struct Setup {
    std::shared_ptr<LinkOwner> owner;
    std::shared_ptr<Mailbox> mailbox;
    Duration patience;
  };
  struct Move {
    Payload payload;
    Link::Done done;
  };

  explicit LinkEnd(Setup setup)
      : patience_(setup.patience), mailbox_(std::move(setup.mailbox)), owner_(std::move(setup.owner)) {}
  virtual ~LinkEnd() = default;

  // From any thread. The owner hears nothing more, and no further `done` runs.
  std::shared_ptr<LinkOwner> Disown();
  // From any thread. Waits out a call of the owner on another thread, which is brief. That call holds the
  // owner, and through it the sync, which could otherwise outlive its ledger.
  void AwaitCall();

  // `endpoints` must last until the link has ended.
  void Begin(Endpoints& endpoints);
  void Hear(const std::string& note);
  // Leaves `move` alone if the link has ended.
  void Add(Move& move);
  // Does what it can. Returns when it must run again even if nothing happens.
  Time Advance(Time now);
  // Ends the link, and tells the owner if it is still there.
  void End(const absl::Status& cause);

  // Null before it has begun, and once it has ended.
  Endpoints* endpoints() const { return endpoints_; }
  // Whether a device may have work to do for it.
  bool busy() const { return !ready_ || !moves_.empty(); }

 protected:
  virtual absl::Status OnBegin() { return absl::OkStatus(); }
  virtual absl::Status OnNote(pb::RdmaNote& note) = 0;
  virtual absl::StatusOr<Time> OnAdvance(Time now) = 0;
  // Must see to it that no buffer in `moves_` is reused while a device may touch it.
  virtual void OnEnd(const absl::Status& cause) = 0;

  static absl::Status Malformed(absl::string_view what);
  static void DescribeRail(const Rail& rail, pb::RdmaRail& out);
  // A rail that has failed to register an arena would fail for it again, so a failure retires the endpoints.
  absl::StatusOr<Region> Register(Rail& rail, const Bytes& buffer, int64_t bytes);
  void Tell(const pb::RdmaNote& note);
  void Degrade(const absl::Status& cause);
  void BecomeReady(const std::vector<Rail*>& rails);
  void FinishOldestMove();
  bool ready() const { return ready_; }

  const Duration patience_;
  std::deque<Move> moves_;

 private:
  void CallOwner(std::function<void(LinkOwner&)> call, bool last = false);
  void EndOnError(const absl::Status& status) {
    if (!status.ok()) End(status);
  }

  const std::shared_ptr<Mailbox> mailbox_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<LinkOwner> owner_ ABSL_GUARDED_BY(mutex_);
  std::thread::id caller_ ABSL_GUARDED_BY(mutex_);
  Endpoints* endpoints_ = nullptr;
  bool ready_ = false;
};

// The sender offers each payload, and holds it until the receiver releases it.
std::shared_ptr<LinkEnd> MakeSender(LinkEnd::Setup setup);
// The receiver reads each offer, in stripes over all its lanes.
std::shared_ptr<LinkEnd> MakeReceiver(LinkEnd::Setup setup);

}  // namespace weightsync::transport::rdma
