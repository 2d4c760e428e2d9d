#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "agent/transport/nccl/group.h"
#include "common/interrupt.h"

namespace weightsync::transport::nccl {

// What NcclHello calls `host`.
std::string HostId();

// A link's hold on its GPU.
struct GpuLease {
  std::shared_ptr<Gpu> gpu;
  std::shared_ptr<Interrupt> left;  // See GpuContext.
  std::shared_ptr<const Gpu::LinkSlot> slot;
};

// One end of a communicator of two ranks. All its NCCL calls are made on a thread of its own, so that one
// that hangs holds up nobody: Abort takes the moves and the GPU's turn away from that thread.
//
// Kernels of several communicators can block one another, so a group needs its GPU's turn at both ends. The
// receiver takes its turn first, and says what it is posting. Only then does the sender take its own, so a
// slow receiver holds up no other. The two must stay in step, so any failure ends the link.
class NcclLink final : public Link, public std::enable_shared_from_this<NcclLink> {
 public:
  using ChooseGpu = std::function<absl::StatusOr<GpuLease>(const pb::NcclHello&)>;
  using OnHang = std::function<void(const absl::Status& cause)>;

  // A sender.
  NcclLink(std::shared_ptr<LinkOwner> owner, Duration patience, ChooseGpu choose)
      : end_(End::kSender), patience_(patience), choose_(std::move(choose)), owner_(std::move(owner)) {}
  // A receiver.
  NcclLink(std::shared_ptr<LinkOwner> owner, GpuLease lease, OnHang on_hang)
      : end_(End::kReceiver),
        on_hang_(std::move(on_hang)),
        owner_(std::move(owner)),
        gpu_(lease.gpu),
        lease_(std::move(lease)) {}

  void Start() override;
  void Hear(std::string_view note) override;
  void Move(Payload payload, Done done) override;
  void Abort(const absl::Status& cause) override;
  std::shared_ptr<Gpu> gpu() const override;
  absl::Status Busy() const override;

 private:
  struct Queued {
    Part part;
    Bytes host;
    Done done;  // Only for a part that ends its move.
  };
  // What the link's thread works with. NCCL may use a group's memory until the communicator has been aborted
  // and the stream is idle.
  struct Worker {
    Gpu& gpu;
    const Gpu::LinkSlot& slot;
    device::Stream& stream;
    device::Communicator* communicator = nullptr;
    std::optional<Group> group;
  };

  absl::Status Accept(pb::NcclNote note);
  absl::Status Launch(GpuLease lease);
  // Null once the link has ended.
  std::shared_ptr<LinkOwner> owner() const;
  void Tell(const pb::NcclNote& note) const;
  void Fail(const absl::Status& cause);
  void Close(const absl::Status& cause);
  absl::Status status() const;

  // On the link's thread.
  void Run(const GpuLease& lease);
  absl::Status Serve(Worker& worker);
  absl::StatusOr<std::string> AgreeOnId(Worker& worker);
  absl::Status WarmUp(Worker& worker);
  void ReportReady(const Gpu& gpu) const;
  absl::Status ReceiveGroup(Worker& worker);
  absl::Status SendGroup(Worker& worker);
  // Returns how many parts the receiver has posted, once this end has their matches.
  absl::StatusOr<size_t> AwaitPost();
  absl::Status AwaitTurn(Gpu& gpu);
  // Makes a group of the first parts in the queue: `most`, or as many as there are buffers for.
  absl::Status Gather(Worker& worker, size_t most);
  absl::Status CopyHostBytes(const Group& group) const;
  absl::Status Exchange(Worker& worker, Time deadline) const;
  // Takes the group's parts off the queue, and finishes the moves that they end.
  void Complete(Worker& worker, bool keep_turn);
  // False at the deadline.
  absl::StatusOr<bool> Poll(Time deadline, const std::function<absl::StatusOr<bool>()>& done) const;

  const End end_;
  const Duration patience_{};
  const ChooseGpu choose_;
  const OnHang on_hang_;
  mutable absl::Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<LinkOwner> owner_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Gpu> gpu_ ABSL_GUARDED_BY(mutex_);
  GpuLease lease_ ABSL_GUARDED_BY(mutex_);  // A receiver's, until its thread takes it.
  // The other end's first note.
  std::optional<pb::NcclNote> greeting_ ABSL_GUARDED_BY(mutex_);
  std::deque<Queued> queue_ ABSL_GUARDED_BY(mutex_);
  std::deque<pb::NcclPost> posts_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const void> turn_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::transport::nccl
