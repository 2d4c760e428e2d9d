#include "agent/transport/nccl_link.h"

#include "agent/device/device.h"
#include "agent/transport/transport.h"
#include "common/thread.h"

namespace weightsync::transport {
namespace {

constexpr int kSenderRank = 0;
constexpr int kReceiverRank = 1;
constexpr std::chrono::milliseconds kTurnCheck(100);

absl::Status WaitStatus(const Wait& wait) {
  RETURN_IF_ERROR(wait.interrupt.status());
  return Clock::now() < wait.deadline ? absl::OkStatus() : Timeout("NCCL did not finish within the timeout.");
}

}  // namespace

std::string NcclHost() {
  const char* host = std::getenv("NCCL_HOSTID");  // NOLINT(concurrency-mt-unsafe)
  return host != nullptr ? host : "";
}

absl::StatusOr<std::shared_ptr<NcclLink>> NcclLink::Open(const std::shared_ptr<Gpu>& gpu, End end) {
  ASSIGN_OR_RETURN(std::shared_ptr<const void> counted, gpu->CountLink());
  std::shared_ptr<NcclLink> link(new NcclLink(gpu, end));
  ASSIGN_OR_RETURN(std::jthread thread,
                   StartThread("an NCCL link", [link, counted = std::move(counted)] { link->Run(); }));
  thread.detach();
  return link;
}

void NcclLink::Break(const absl::Status& cause) {
  mutex_.Lock();
  status_.Update(cause);
  const absl::Status first = status_;
  mutex_.Unlock();
  broken_.Raise(first);
}

absl::Status NcclLink::AwaitState(const char* what, Duration patience, const Wait& wait,
                                  const std::function<bool()>& reached,
                                  const std::function<absl::Status()>& meanwhile) {
  {
    const Time start = Clock::now();
    bool interrupted = false;
    const Interrupt::Watch watch(wait.interrupt, [&](const absl::Status&) {
      absl::MutexLock lock(&mutex_);
      interrupted = true;
    });
    absl::MutexLock lock(&mutex_);
    const Time end = std::min(wait.deadline, start + patience);
    const auto over = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return reached() || !status_.ok() || interrupted;
    };
    while (meanwhile && Clock::now() + kHeartbeat < end &&
           !AwaitUntil(mutex_, Clock::now() + kHeartbeat, over)) {
      mutex_.Unlock();
      const absl::Status going = meanwhile();
      mutex_.Lock();
      RETURN_IF_ERROR(going);
    }
    AwaitUntil(mutex_, end, over);
    if (reached()) return absl::OkStatus();
    longest_failed_wait_ = std::max(longest_failed_wait_, Clock::now() - start);
    RETURN_IF_ERROR(status_);
  }
  RETURN_IF_ERROR(WaitStatus(wait));
  Break(Unavailable(what, " on ", gpu_->uuid(), " did not finish within ",
                    ToString(std::chrono::round<std::chrono::milliseconds>(patience)), "."));
  return broken_.status();
}

absl::StatusOr<std::string> NcclLink::AwaitId(Duration patience, const Wait& wait) {
  RETURN_IF_ERROR(AwaitState("making an NCCL id", patience, wait,
                             [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return !id_.empty(); }));
  absl::MutexLock lock(&mutex_);
  return id_;
}

absl::Status NcclLink::AwaitJoined(Duration patience, const Wait& wait,
                                   const std::function<absl::Status()>& meanwhile) {
  return AwaitState(
      "joining an NCCL communicator", patience, wait,
      [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return joined_; }, meanwhile);
}

absl::StatusOr<std::shared_ptr<const void>> NcclLink::AwaitTurn(const Wait& wait) const {
  while (true) {
    std::shared_ptr<const void> turn = gpu_->TakeTurn(
        end_ == End::kSender ? Gpu::Use::kSend : Gpu::Use::kReceive, Clock::now() + kTurnCheck);
    RETURN_IF_ERROR(broken_.status());
    RETURN_IF_ERROR(WaitStatus(wait));
    if (turn != nullptr) return turn;
  }
}

absl::Status NcclLink::Exchange(const DeviceBuffer& buffer, std::vector<ByteRange> ranges, Duration patience,
                                const Wait& wait) {
  {
    absl::MutexLock lock(&mutex_);
    RETURN_IF_ERROR(status_);
    job_ = {buffer, std::move(ranges)};
  }
  absl::Status status = AwaitState(end_ == End::kSender ? "an NCCL send" : "an NCCL receive", patience, wait,
                                   [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return !job_; });
  if (status.ok()) return status;
  Break(absl::CancelledError("a transfer on its NCCL link was given up."));
  absl::MutexLock lock(&mutex_);
  job_.reset();
  return status;
}

void NcclLink::Run() {
  const absl::StatusOr<std::unique_ptr<device::Stream>> stream = gpu_->device().NewStream();
  if (!stream.ok()) return Break(stream.status());
  // NCCL may use a job's memory until the communicator is aborted and the stream is idle.
  Job job{gpu_->zeros(), {{0, gpu_->zeros()->bytes()}}};
  Break(Serve(**stream, job));
  (*stream)->Finish().IgnoreError();
}

absl::StatusOr<std::string> NcclLink::AgreeOnId(device::Stream& stream) {
  ASSIGN_OR_RETURN(const std::string id, end_ == End::kSender ? device::NewNcclId(stream) : std::string());
  absl::MutexLock lock(&mutex_);
  id_ = id;
  Await(mutex_, [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return pairing_ || !status_.ok(); });
  RETURN_IF_ERROR(status_);
  return pairing_->nccl_id();
}

absl::Status NcclLink::Serve(device::Stream& stream, Job& job) {
  ASSIGN_OR_RETURN(const std::string id, AgreeOnId(stream));
  ASSIGN_OR_RETURN(const std::unique_ptr<device::Communicator> communicator,
                   device::JoinNccl(stream, id, end_ == End::kSender ? kSenderRank : kReceiverRank, 2));

  // The first job is a warm-up, as NCCL makes its connections on first use.
  absl::Status status = Poll([&] { return communicator->Ready(); });
  while (status.ok() && (status = RunJob(*communicator, stream, job)).ok()) {
    job = {};
    absl::MutexLock lock(&mutex_);
    joined_ = true;
    job_.reset();
    Await(mutex_, [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return job_ || !status_.ok(); });
    if (status = status_; status.ok()) job = *job_;
  }
  Break(status);  // Before the abort, which may take long.
  return status;
}

absl::Status NcclLink::RunJob(device::Communicator& communicator, device::Stream& stream, const Job& job) {
  using Transfer = device::Communicator::Transfer;
  const bool sends = end_ == End::kSender;
  std::vector<Transfer> transfers;
  transfers.reserve(job.ranges.size());
  for (const auto& [offset, bytes] : job.ranges) {
    transfers.push_back({sends ? Transfer::kSend : Transfer::kReceive, sends ? kReceiverRank : kSenderRank,
                         job.buffer->data() + offset, bytes});
  }
  RETURN_IF_ERROR(communicator.Post(transfers));
  // The stream is also idle before NCCL has queued its kernels, so that is asked first. After an error the
  // kernels may end without their bytes, so it is asked again afterwards.
  RETURN_IF_ERROR(Poll([&] {
    const absl::StatusOr<bool> ready = communicator.Ready();
    return ready.value_or(false) ? stream.Idle() : ready;
  }));
  return communicator.Ready().status();
}

absl::Status NcclLink::Poll(const std::function<absl::StatusOr<bool>()>& done) {
  const auto done_unless_broken = [&]() -> absl::StatusOr<bool> {
    RETURN_IF_ERROR(broken_.status());
    return done();
  };
  return device::PollUntil(Time::max(), done_unless_broken).status();
}

}  // namespace weightsync::transport
