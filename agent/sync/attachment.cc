#include "agent/sync/attachment.h"

#include "common/status.h"

namespace weightsync {
namespace {

// A try may cost a self-test, so the pause doubles, up to about an hour.
constexpr std::chrono::minutes kFirstPause(1);
constexpr int kMostDoublings = 6;
constexpr std::chrono::milliseconds kOpeningCheck(50);

}  // namespace

absl::Status Attachment::Follow(const pb::Call& call, Duration timeout) {
  executor_failure_ = Clipped(call.executor_failure(), kMaxCause);
  // An offloaded rank's tensors will come back to where they were.
  if (!call.has_device() && call.offloaded()) return absl::OkStatus();
  const Wait wait{Clock::now() + timeout, node_.closing()};
  if (call.device().uuid() != claim_.uuid()) {
    RETURN_IF_ERROR(Detach(wait));
    failures_ = 0;
    next_try_ = {};
  }
  claim_ = call.device();
  if (claim_.uuid().empty()) {
    cause_.clear();
  } else if (const absl::Status status =
                 seat_ != nullptr ? seat_->gpu()->device().status() : absl::OkStatus();
             !status.ok()) {
    RETURN_IF_ERROR(Detach(wait));
    RETURN_IF_ERROR(GiveUp(status.message()));
  } else if (!has_window_ && Clock::now() >= next_try_) {
    RETURN_IF_ERROR(Attach(timeout, wait));
  }
  node_.detours().OfRank(member_, !executor_failure_.empty() ? ExecutorNote()
                                  : cause_.empty()           ? PinningNote()
                                                             : WindowNote());
  return absl::OkStatus();
}

bool Attachment::AwaitOpening(Duration patience, const Wait& wait) {
  // Only the call that began it waits.
  const Time deadline = Clock::now() + (opening_ == nullptr ? patience : Duration::zero());
  if (opening_ == nullptr) opening_ = node_.gpus().Open(claim_.uuid());
  while (opening_->wait_until(std::min(deadline, Clock::now() + kOpeningCheck)) !=
         std::future_status::ready) {
    if (Clock::now() >= deadline || !wait.interrupt.status().ok()) return false;
  }
  return true;
}

absl::Status Attachment::Attach(Duration timeout, const Wait& wait) {
  if (seat_ == nullptr) {
    if (!AwaitOpening(timeout / 2, wait)) {
      cause_ =
          absl::StrCat("the agent's self-test of ", Clipped(claim_.uuid(), kMaxCause), " has not ended yet.");
      return absl::OkStatus();
    }
    const absl::StatusOr<std::shared_ptr<Gpu>> gpu = std::exchange(opening_, nullptr)->get();
    const absl::Status usable = gpu.ok() ? (*gpu)->device().status() : gpu.status();
    if (!usable.ok()) return GiveUp(usable.message());
    seat_ = node_.seats().Take(*gpu);
  }
  absl::StatusOr<std::unique_ptr<Window>> window =
      CreateDeviceWindow(seat_->gpu(), port_.pump->window().slots());
  if (!window.ok()) return GiveUp(window.status().message());
  pb::Hook hook;
  hook.mutable_window()->set_uuid(claim_.uuid());
  hook.mutable_window()->set_bytes((*window)->bytes());
  const absl::StatusOr<pb::Ack> ack = port_.pump->RunHook(
      pb::Hook::IMPORT, {Clock::now() + timeout, wait.interrupt}, hook, (*window)->descriptor());
  if (!ack.ok()) return ack.status();
  if (!ack->not_imported().empty())
    return GiveUp("it could not import the device window: " + Clipped(ack->not_imported(), kMaxCause));
  port_.pump->UseDevice(*std::move(window));
  has_window_ = true;
  cause_.clear();
  return absl::OkStatus();
}

absl::Status Attachment::Detach(const Wait& wait) {
  port_.pump->UseDevice(nullptr);
  opening_ = nullptr;
  seat_ = nullptr;
  // The memory is not freed while the rank maps it.
  return std::exchange(has_window_, false) ? port_.pump->RunHook(pb::Hook::IMPORT, wait).status()
                                           : absl::OkStatus();
}

absl::Status Attachment::GiveUp(absl::string_view cause) {
  cause_ = std::string(cause);
  next_try_ = Clock::now() + kFirstPause * (1 << std::min(failures_++, kMostDoublings));
  return absl::OkStatus();
}

std::string Attachment::ExecutorNote() const {
  return executor_failure_.empty()
             ? ""
             : absl::StrCat("torch copies the tensors of ", port_.name, ": ", executor_failure_);
}

std::string Attachment::WindowNote() const {
  return cause_.empty() ? "" : absl::StrCat("The host window is used for ", port_.name, ": ", cause_);
}

std::string Attachment::PinningNote() const {
  const absl::Status own = seat_ != nullptr ? seat_->gpu()->unpinned() : absl::OkStatus();
  const std::string cause = own.ok() ? Clipped(claim_.unpinned(), kMaxCause) : std::string(own.message());
  return cause.empty()
             ? ""
             : absl::StrCat("Copies for ", port_.name, " use host memory that is not pinned: ", cause);
}

}  // namespace weightsync
