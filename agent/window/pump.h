#pragma once

#include <deque>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "agent/window/batch.h"
#include "agent/window/channel.h"
#include "agent/window/shares.h"
#include "agent/window/timeline.h"
#include "agent/window/window.h"
#include "common/interrupt.h"
#include "common/thread_pool.h"

namespace weightsync::window {

// A hook of the kind that `select` sets, such as &pb::Hook::mutable_recover.
template <typename Body>
pb::Hook HookOf(Body* (pb::Hook::*select)(), std::type_identity_t<Body> body = {}) {
  pb::Hook hook;
  *(hook.*select)() = std::move(body);
  return hook;
}

// The agent's end of a rank's windows: it keeps the rank and the agent busy on different slots. Work goes in
// through a Pass. A rank always has a host window, and may have a device window with as many slots. A batch
// has the slot of its number in both. Thread-safe, and held by shared_ptr.
class Pump : public std::enable_shared_from_this<Pump> {
 public:
  // `rank` names the rank in errors.
  Pump(std::shared_ptr<Channel> channel, std::unique_ptr<Window> window, ThreadPool& pool, std::string rank);

  const Window& window() const { return *window_; }

  // Between batches. The rank has mapped `device`, unless that is null.
  void UseDevice(std::shared_ptr<const Window> device) {
    absl::MutexLock lock(&mutex_);
    device_.swap(device);
  }

  // The rank is inside a call, and will carry out batches.
  void Open();
  // Whether its executor is a GPU's, which wants large batches and pins what it maps.
  void SetOnGpu(bool on_gpu) {
    absl::MutexLock lock(&mutex_);
    on_gpu_ = on_gpu;
  }
  // Whether it is inside a call, with a device window.
  bool OpenOnDevice() const {
    absl::MutexLock lock(&mutex_);
    return open_ && device_ != nullptr;
  }
  // Refuses further batches. Fails if the rank has not answered the earlier ones by the deadline.
  absl::Status Shut(Time deadline);
  // The rank's shards are about to be numbered anew. Waits as Shut does, and ends every pass that has begun.
  absl::Status EndPasses(Time deadline);
  // The connection has ended.
  void Break(const absl::Status& cause);

  // Records into `timeline` from now on, unless that is null. Returns the last one.
  std::unique_ptr<Timeline> Record(std::unique_ptr<Timeline> timeline) {
    absl::MutexLock lock(&mutex_);
    return std::exchange(timeline_, std::move(timeline));
  }

  // Fails if nothing was waiting for this answer.
  absl::Status Acknowledge(const pb::Ack& ack);

  // Has the rank run a hook, and returns its answer.
  absl::StatusOr<pb::Ack> RunHook(pb::Hook hook, const Wait& wait, int descriptor = -1);

 private:
  friend class Pass;

  // Guarded by the pump's mutex.
  struct Progress {
    absl::Status status;
    int batches = 0;                       // In slots.
    int working = 0;                       // Whose work is running now.
    std::shared_ptr<const Window> device;  // The pump's, when the pass began. It does not change.
    uint64_t era = 0;                      // The pump's, when the pass began.
    bool on_gpu = false;                   // Also as it was when the pass began.
  };
  struct Slot {
    enum State { kFree, kWriting, kReady, kSent, kReading } state = kFree;
    std::shared_ptr<Progress> pass;
    Batch batch;
    Time sent;
  };

  // Leaves an empty batch in the place of `batch`.
  absl::Status Submit(const std::shared_ptr<Progress>& pass, Batch& batch, Time deadline);
  // Start runs the slot's work for kWriting or kReading, in place or on the pool. The mutex is released while
  // Work runs. Complete then moves the slot to its next state.
  void Start(int index, Slot::State state) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Work(int index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Complete(int index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Free(Slot& slot) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Late() const;

  const std::shared_ptr<Channel> channel_;
  const std::unique_ptr<Window> window_;
  ThreadPool& pool_;
  const std::string rank_;

  mutable absl::Mutex mutex_;
  std::shared_ptr<const Window> device_ ABSL_GUARDED_BY(mutex_);
  bool open_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t era_ ABSL_GUARDED_BY(mutex_) = 0;  // Counts the calls of EndPasses.
  absl::Status broken_ ABSL_GUARDED_BY(mutex_);
  std::vector<Slot> slots_ ABSL_GUARDED_BY(mutex_);
  // Empty, but with room for steps. A reader makes a pass for each batch that it sends.
  std::vector<Batch> spare_batches_ ABSL_GUARDED_BY(mutex_);
  std::deque<int> free_ ABSL_GUARDED_BY(mutex_);
  std::deque<int> unsent_ ABSL_GUARDED_BY(mutex_);  // In the order in which the rank must get them.
  bool on_gpu_ ABSL_GUARDED_BY(mutex_) = false;
  Shares shares_ ABSL_GUARDED_BY(mutex_);
  bool hook_running_ ABSL_GUARDED_BY(mutex_) = false;
  pb::Ack hook_ack_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Timeline> timeline_ ABSL_GUARDED_BY(mutex_);
};

// A sequence of steps through one pump. The first error sticks, and no later step is carried out.
// Used from one thread. Once it is finished or destroyed, no step's work is running or will run.
class Pass {
 public:
  Pass(std::shared_ptr<Pump> pump, const Wait& wait);
  ~Pass();

  // The GPU of the device window, or null.
  Gpu* gpu() const { return progress_->device != nullptr ? progress_->device->gpu() : nullptr; }

  // Blocks while every slot is in use.
  absl::Status Add(Step&& step);
  // Hands over the steps that are waiting for their slot to fill up.
  absl::Status Flush();
  // Also waits until no more than so many of its batches are left to do.
  absl::Status Drain(int batches);
  absl::Status Finish();

 private:
  const std::shared_ptr<Pump> pump_;
  const Time deadline_;
  const std::shared_ptr<Pump::Progress> progress_ = std::make_shared<Pump::Progress>();
  const Interrupt::Watch watch_;
  Batch batch_;
};

}  // namespace weightsync::window

namespace weightsync {
using window::Pass;
}  // namespace weightsync
