#include "agent/node/gpu_attachment.h"

#include "common/status.h"

namespace weightsync::node {

// A try may cost a self-test, so they are far apart.
constexpr std::chrono::minutes kFirstPause(1);
constexpr std::chrono::hours kLongestPause(1);
constexpr std::chrono::milliseconds kOpeningCheck(50);

absl::Status GpuAttachment::Follow(const pb::Call& call, Duration timeout) {
  executor_failure_ = Clipped(call.executor_failure(), coordinator::kMaxCause);
  // An offloaded rank's tensors will come back to where they were.
  if (!call.has_device() && call.offloaded()) return absl::OkStatus();
  const Wait wait{Clock::now() + timeout, node_.closing()};
  if (call.device().uuid() != claim_.uuid()) {
    RETURN_IF_ERROR(Detach(wait));
    backoff_.Reset();
  }
  claim_ = call.device();
  const absl::Status status = context_ != nullptr ? context_->gpu()->device().status() : absl::OkStatus();
  if (claim_.uuid().empty()) {
    cause_.clear();
  } else if (!status.ok()) {
    RETURN_IF_ERROR(Detach(wait));
    RETURN_IF_ERROR(GiveUp(status.message()));
  } else if (!has_window_ && !backoff_.waiting()) {
    RETURN_IF_ERROR(Attach(timeout, wait));
  }
  const std::vector<pb::Reason> reasons = Reasons();
  node_.fallbacks().OfRank(member_, reasons.empty() ? "" : reasons.front().detail());
  return absl::OkStatus();
}

bool GpuAttachment::AwaitOpening(Duration patience, const Wait& wait) {
  // Only the call that began it waits.
  const Time deadline = Clock::now() + (opening_ == nullptr ? patience : Duration::zero());
  if (opening_ == nullptr) opening_ = node_.services().gpus.Open(claim_.uuid());
  while (opening_->wait_until(std::min(deadline, Clock::now() + kOpeningCheck)) !=
         std::future_status::ready) {
    if (Clock::now() >= deadline || !wait.interrupt.status().ok()) return false;
  }
  return true;
}

absl::Status GpuAttachment::Attach(Duration timeout, const Wait& wait) {
  if (context_ == nullptr) {
    if (!AwaitOpening(timeout / 2, wait)) {
      cause_ = absl::StrCat("the agent's self-test of ", Clipped(claim_.uuid(), coordinator::kMaxCause),
                            " has not ended yet.");
      return absl::OkStatus();
    }
    const absl::StatusOr<std::shared_ptr<Gpu>> gpu = std::exchange(opening_, nullptr)->get();
    const absl::Status usable = gpu.ok() ? (*gpu)->device().status() : gpu.status();
    if (!usable.ok()) return GiveUp(usable.message());
    context_ = node_.gpu_contexts().Take(*gpu);
  }
  absl::StatusOr<std::unique_ptr<window::Window>> window =
      window::CreateDeviceWindow(context_->gpu(), memory_.pump->window().slots());
  if (!window.ok()) return GiveUp(window.status().message());
  pb::Hook hook;
  hook.mutable_map_device()->mutable_window()->set_uuid(claim_.uuid());
  hook.mutable_map_device()->mutable_window()->set_bytes((*window)->bytes());
  const absl::StatusOr<pb::Ack> ack =
      memory_.pump->RunHook(hook, {Clock::now() + timeout, wait.interrupt}, (*window)->descriptor());
  if (!ack.ok()) return ack.status();
  if (ack->has_not_mapped())
    return GiveUp("it could not import the device window: " +
                  Clipped(ack->not_mapped(), coordinator::kMaxCause));
  memory_.pump->UseDevice(*std::move(window));
  has_window_ = true;
  cause_.clear();
  return absl::OkStatus();
}

absl::Status GpuAttachment::Detach(const Wait& wait) {
  memory_.pump->UseDevice(nullptr);
  opening_ = nullptr;
  context_ = nullptr;
  // The memory is not freed while the rank maps it.
  return std::exchange(has_window_, false)
             ? memory_.RunHook(window::HookOf(&pb::Hook::mutable_map_device), wait)
             : absl::OkStatus();
}

absl::Status GpuAttachment::GiveUp(absl::string_view cause) {
  cause_ = std::string(cause);
  backoff_.Fail(kFirstPause, kLongestPause);
  return absl::OkStatus();
}

std::vector<pb::Reason> GpuAttachment::Reasons() const {
  std::vector<pb::Reason> reasons;
  const auto add = [&](pb::Reason::Code code, const char* before, const char* after,
                       const std::string& cause) {
    if (cause.empty()) return;
    reasons.emplace_back().set_code(code);
    reasons.back().set_detail(absl::StrCat(before, memory_.name, after, ": ", cause));
  };
  const absl::Status unpinned = context_ != nullptr ? context_->gpu()->unpinned() : absl::OkStatus();
  add(pb::Reason::TORCH_EXECUTOR, "torch copies the tensors of ", "", executor_failure_);
  add(pb::Reason::HOST_WINDOW, "The host window is used for ", "", cause_);
  add(pb::Reason::UNPINNED, "Copies for ", " use host memory that is not pinned",
      unpinned.ok() ? Clipped(claim_.unpinned(), coordinator::kMaxCause) : std::string(unpinned.message()));
  return reasons;
}

}  // namespace weightsync::node
