#include "agent/window/pump.h"

#include "common/status.h"

namespace weightsync::window {
namespace {

const char* HookName(const pb::Hook& hook) {
  return hook.has_before_update()  ? "before_update"
         : hook.has_after_update() ? "after_update"
         : hook.has_load_batch()   ? "load"
                                   : "the client";
}

}  // namespace

Pump::Pump(std::shared_ptr<Channel> channel, std::unique_ptr<Window> window, ThreadPool& pool,
           std::string rank)
    : channel_(std::move(channel)),
      window_(std::move(window)),
      pool_(pool),
      rank_(std::move(rank)),
      slots_(window_->slots()),
      shares_(*channel_) {
  for (int i = 0; i < window_->slots(); ++i) free_.push_back(i);
}

void Pump::Open() {
  absl::MutexLock lock(&mutex_);
  open_ = true;
  shares_.Prune();
}

absl::Status Pump::Shut(Time deadline) {
  absl::MutexLock lock(&mutex_);
  open_ = false;
  const bool settled = AwaitUntil(mutex_, deadline, [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !broken_.ok() || (free_.size() == slots_.size() && !hook_running_);
  });
  shares_.Prune();
  return settled ? absl::OkStatus() : Late();
}

absl::Status Pump::EndPasses(Time deadline) {
  RETURN_IF_ERROR(Shut(deadline));
  absl::MutexLock lock(&mutex_);
  ++era_;
  open_ = true;
  return absl::OkStatus();
}

void Pump::Break(const absl::Status& cause) {
  absl::MutexLock lock(&mutex_);
  broken_.Update(cause);
  for (Slot& slot : slots_) {
    if (slot.pass != nullptr) slot.pass->status.Update(cause);
  }
}

absl::Status Pump::Late() const { return Timeout(rank_, " did not finish its copies within the timeout."); }

absl::Status Pump::Submit(const std::shared_ptr<Progress>& pass, Batch& batch, Time deadline) {
  absl::MutexLock lock(&mutex_);
  const bool in_time = AwaitUntil(mutex_, deadline, [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !free_.empty() || !open_ || !broken_.ok() || !pass->status.ok();
  });
  pass->status.Update(broken_);
  if (!open_ || pass->era != era_ || (pass->device != nullptr && pass->device != device_))
    pass->status.Update(Unavailable(rank_, " is not inside a call."));
  if (!in_time) pass->status.Update(Late());
  RETURN_IF_ERROR(pass->status);

  const int index = free_.front();
  free_.pop_front();
  Slot& slot = slots_[index];
  for (const Step& step : batch.steps()) {
    if (step.arena != nullptr) shares_.Add(*step.arena, step.owner, pass->on_gpu);
  }
  std::swap(slot.batch, batch);
  slot.pass = pass;
  ++pass->batches;
  unsent_.push_back(index);
  Start(index, Slot::kWriting);
  return absl::OkStatus();
}

void Pump::Start(int index, Slot::State state) {
  Slot& slot = slots_[index];
  slot.state = state;
  if (slot.batch.brief(state == Slot::kReading)) return Work(index);
  pool_.Submit([self = shared_from_this(), index] {
    absl::MutexLock lock(&self->mutex_);
    self->Work(index);
  });
}

void Pump::Work(int index) {
  Slot& slot = slots_[index];
  if (slot.pass->status.ok()) {
    ++slot.pass->working;
    mutex_.Unlock();
    const Time begin = Clock::now();
    const bool reading = slot.state == Slot::kReading;
    const Window* const device = slot.pass->device.get();
    const absl::Status status = reading ? slot.batch.Collect(index, *window_, device, rank_)
                                        : slot.batch.Prepare(index, *window_, device);
    mutex_.Lock();
    if (timeline_ != nullptr && !slot.batch.idle(reading))
      timeline_->NoteWork(index, reading ? "check and encode" : "decode", begin, slot.batch.covered_bytes());
    --slot.pass->working;
    slot.pass->status.Update(status);
  }
  Complete(index);
}

void Pump::Complete(int index) {
  if (slots_[index].state == Slot::kReading) return Free(slots_[index]);
  slots_[index].state = Slot::kReady;
  for (; !unsent_.empty() && slots_[unsent_.front()].state == Slot::kReady; unsent_.pop_front()) {
    Slot& next = slots_[unsent_.front()];
    if (!next.pass->status.ok()) {
      Free(next);
      continue;
    }
    pb::ToRank message;
    auto& batch = *message.mutable_batch();
    batch.set_slot(unsent_.front());
    batch.set_list_offset(unsent_.front() * window_->slot_bytes() + next.batch.list_offset());
    batch.set_list_bytes(next.batch.list_bytes());
    batch.set_writes(std::ranges::any_of(next.batch.steps(), list::Writes, &Step::op));
    next.state = Slot::kSent;
    next.sent = Clock::now();
    channel_->Send(message);
  }
}

void Pump::Free(Slot& slot) {
  --slot.pass->batches;
  slot.pass.reset();
  slot.batch.Clear();
  slot.state = Slot::kFree;
  free_.push_back(static_cast<int>(&slot - slots_.data()));
}

absl::Status Pump::Acknowledge(const pb::Ack& ack) {
  absl::MutexLock lock(&mutex_);
  if (ack.hook() ? !hook_running_ : ack.slot() >= slots_.size() || slots_[ack.slot()].state != Slot::kSent)
    return Unavailable("the client answered a request that it had not been sent.");
  if (ack.hook()) {
    hook_running_ = false;
    hook_ack_ = ack;
    return absl::OkStatus();
  }
  Slot& slot = slots_[ack.slot()];
  if (timeline_ != nullptr) timeline_->NoteRank("copy", slot.sent, slot.batch.covered_bytes());
  if (ack.has_error()) slot.pass->status.Update(Unavailable(rank_, " raised ", ack.error()));
  Start(static_cast<int>(ack.slot()), Slot::kReading);
  return absl::OkStatus();
}

absl::StatusOr<pb::Ack> Pump::RunHook(pb::Hook hook, const Wait& wait, int descriptor) {
  absl::Status interrupted;
  const Interrupt::Watch watch(wait.interrupt, [&](const absl::Status& cause) {
    absl::MutexLock lock(&mutex_);
    interrupted = cause;
  });
  absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(interrupted);
  pb::ToRank message;
  *message.mutable_hook() = std::move(hook);
  hook_running_ = true;
  const Time sent = Clock::now();
  channel_->Send(message, descriptor);
  AwaitUntil(mutex_, wait.deadline, [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !hook_running_ || !broken_.ok() || !interrupted.ok();
  });
  RETURN_IF_ERROR(interrupted);
  RETURN_IF_ERROR(broken_);
  const char* name = HookName(message.hook());
  if (hook_running_) return Timeout(rank_, " did not return from ", name, " within the timeout.");
  if (timeline_ != nullptr)
    timeline_->NoteRank(message.hook().has_prepare()   ? "prepare"
                        : message.hook().has_measure() ? "measure"
                                                       : name,
                        sent, 0);
  if (hook_ack_.has_error()) return Unavailable(name, " of ", rank_, " raised ", hook_ack_.error());
  return std::move(hook_ack_);
}

Pass::Pass(std::shared_ptr<Pump> pump, const Wait& wait)
    : pump_(std::move(pump)),
      deadline_(wait.deadline),
      watch_(wait.interrupt, [this](const absl::Status& cause) {
        absl::MutexLock lock(&pump_->mutex_);
        progress_->status.Update(cause);
      }) {
  absl::MutexLock lock(&pump_->mutex_);
  // A rank keeps the window of a GPU that has failed until its next call.
  if (pump_->device_ != nullptr && pump_->device_->kernels().status().ok())
    progress_->device = pump_->device_;
  progress_->on_gpu = pump_->on_gpu_;
  progress_->era = pump_->era_;
  if (pump_->spare_batches_.empty()) return;
  batch_ = std::move(pump_->spare_batches_.back());
  pump_->spare_batches_.pop_back();
}

Pass::~Pass() {
  batch_.Clear();
  absl::MutexLock lock(&pump_->mutex_);
  if (pump_->spare_batches_.size() < pump_->slots_.size()) pump_->spare_batches_.push_back(std::move(batch_));
  progress_->status.Update(absl::CancelledError());
  Await(pump_->mutex_, [this] { return progress_->working == 0; });
}

absl::Status Pass::Add(Step&& step) {
  if (step.twin.device != nullptr && gpu() == nullptr)
    return Unavailable(pump_->rank_, " has no device window.");
  const Batch::Room room{pump_->window().slot_bytes(), gpu() != nullptr ? progress_->device->slot_bytes() : 0,
                         progress_->on_gpu};
  if (batch_.TryAdd(step, room)) return absl::OkStatus();
  RETURN_IF_ERROR(Flush());
  if (batch_.TryAdd(step, room)) return absl::OkStatus();
  return Unavailable("a step does not fit the window of ", pump_->rank_, ".");
}

absl::Status Pass::Flush() {
  if (batch_.steps().empty()) return absl::OkStatus();
  absl::Status submitted = pump_->Submit(progress_, batch_, deadline_);
  batch_.Clear();
  return submitted;
}

absl::Status Pass::Drain(int batches) {
  Flush().IgnoreError();  // It sticks in the progress.
  absl::MutexLock lock(&pump_->mutex_);
  if (!AwaitUntil(pump_->mutex_, deadline_,
                  [&] { return progress_->batches <= batches || !progress_->status.ok(); })) {
    progress_->status = pump_->Late();
  }
  return progress_->status;
}

absl::Status Pass::Finish() {
  Drain(0).IgnoreError();
  absl::MutexLock lock(&pump_->mutex_);
  Await(pump_->mutex_, [this] { return progress_->working == 0; });
  return progress_->status;
}

}  // namespace weightsync::window
