#include "agent/transport/nccl/nccl_link.h"

#include <cstdlib>

#include "agent/gpu/generation.h"
#include "agent/gpu/nccl_network.h"
#include "common/text.h"
#include "common/thread.h"

namespace weightsync::transport::nccl {
namespace {

// It bounds how long one link keeps its GPU's turn, if its moves are large and on the host.
constexpr size_t kMostPartsInGroup = 16;
// A receiver is only ahead of its sender by groups that have no bytes.
constexpr size_t kMostPosts = 64;
constexpr std::chrono::milliseconds kTurnCheck(100);

absl::Status SenselessNote() { return Unavailable("the other end of an NCCL link sent a malformed note."); }

}  // namespace

std::string HostId() {
  const char* host = std::getenv("NCCL_HOSTID");  // NOLINT(concurrency-mt-unsafe)
  return host != nullptr ? host : "";
}

void NcclLink::Start() {
  if (end_ == End::kSender) return;  // It has no GPU until it hears of the receiver's.
  mutex_.Lock();
  GpuLease lease = std::move(lease_);
  mutex_.Unlock();
  pb::NcclNote note;
  pb::NcclHello& hello = *note.mutable_hello();
  hello.set_uuid(lease.gpu->uuid());
  hello.set_host(HostId());
  hello.set_rail(lease.gpu->device().info().rail);
  hello.set_network(lease.gpu->support().nccl_network);
  if (const absl::Status launched = Launch(std::move(lease)); !launched.ok()) return Fail(launched);
  Tell(note);
}

void NcclLink::Hear(std::string_view note) {
  pb::NcclNote parsed;
  const bool sound = parsed.ParseFromArray(note.data(), static_cast<int>(note.size()));
  if (const absl::Status accepted = sound ? Accept(std::move(parsed)) : SenselessNote(); !accepted.ok())
    Fail(accepted);
}

absl::Status NcclLink::Accept(pb::NcclNote note) {
  const bool sends = end_ == End::kSender;
  {
    absl::MutexLock lock(&mutex_);
    RETURN_IF_ERROR(status_);
    if (greeting_) {
      const size_t parts = note.post().parts_size();
      if (!sends || parts == 0 || parts > kMostPartsInGroup || posts_.size() == kMostPosts)
        return SenselessNote();
      posts_.push_back(std::move(*note.mutable_post()));
      return absl::OkStatus();
    }
    if (!(sends ? note.has_hello() : note.has_offer())) return SenselessNote();
    greeting_ = note;
  }
  if (!sends) return absl::OkStatus();
  ASSIGN_OR_RETURN(GpuLease lease, choose_(note.hello()));
  return Launch(std::move(lease));
}

absl::Status NcclLink::Launch(GpuLease lease) {
  {
    absl::MutexLock lock(&mutex_);
    gpu_ = lease.gpu;
  }
  ASSIGN_OR_RETURN(std::jthread thread,
                   StartThread("an NCCL link",
                               [self = shared_from_this(), lease = std::move(lease)] { self->Run(lease); }));
  thread.detach();
  return absl::OkStatus();
}

void NcclLink::Move(Payload payload, Done done) {
  absl::StatusOr<std::vector<Part>> parts = CutIntoParts(payload);
  if (!parts.ok()) return Fail(parts.status());
  absl::MutexLock lock(&mutex_);
  if (!status_.ok()) return;
  for (Part& part : *parts) queue_.push_back({std::move(part), payload.host});
  queue_.back().done = std::move(done);
}

void NcclLink::Abort(const absl::Status& cause) {
  Close(cause);
  if (on_hang_ && absl::IsDeadlineExceeded(cause)) on_hang_(cause);
}

void NcclLink::Close(const absl::Status& cause) {
  // These are dropped after the lock, as that may run any code.
  std::shared_ptr<LinkOwner> owner;
  std::deque<Queued> queue;
  std::shared_ptr<const void> turn;
  absl::MutexLock lock(&mutex_);
  status_.Update(cause.ok() ? absl::CancelledError("the NCCL link was closed.") : cause);
  owner.swap(owner_);
  queue.swap(queue_);
  turn.swap(turn_);
}

void NcclLink::Fail(const absl::Status& cause) {
  if (const std::shared_ptr<LinkOwner> told = owner()) told->Fail(cause);
  Close(cause);
}

void NcclLink::Tell(const pb::NcclNote& note) const {
  if (const std::shared_ptr<LinkOwner> told = owner()) told->Tell(note.SerializeAsString());
}

std::shared_ptr<LinkOwner> NcclLink::owner() const {
  absl::MutexLock lock(&mutex_);
  return owner_;
}

std::shared_ptr<Gpu> NcclLink::gpu() const {
  absl::MutexLock lock(&mutex_);
  return gpu_;
}

absl::Status NcclLink::status() const {
  absl::MutexLock lock(&mutex_);
  return status_;
}

absl::Status NcclLink::Busy() const {
  const std::shared_ptr<Gpu> own = gpu();
  return own != nullptr ? gpu::CheckNotGenerating(own->uuid()) : absl::OkStatus();
}

void NcclLink::Run(const GpuLease& lease) {
  const Interrupt::Watch left(*lease.left, [this](const absl::Status& cause) {
    absl::MutexLock lock(&mutex_);
    status_.Update(cause);
  });
  const absl::StatusOr<std::unique_ptr<device::Stream>> stream = lease.gpu->device().NewStream();
  if (!stream.ok()) return Fail(stream.status());
  Worker worker{*lease.gpu, *lease.slot, **stream};
  Fail(Serve(worker));
  (*stream)->Finish().IgnoreError();
}

absl::Status NcclLink::Serve(Worker& worker) {
  const bool sends = end_ == End::kSender;
  ASSIGN_OR_RETURN(const std::string id, AgreeOnId(worker));
  ASSIGN_OR_RETURN(const std::unique_ptr<device::Communicator> communicator,
                   device::JoinNccl(worker.stream, id, sends ? kSenderRank : kReceiverRank, 2));
  worker.communicator = communicator.get();
  absl::Status status = WarmUp(worker);
  if (status.ok()) ReportReady(worker.gpu);
  while (status.ok()) status = sends ? SendGroup(worker) : ReceiveGroup(worker);
  Fail(status);  // Before the communicator's abort, which may take long.
  return status;
}

absl::StatusOr<std::string> NcclLink::AgreeOnId(Worker& worker) {
  if (end_ == End::kReceiver) {
    absl::MutexLock lock(&mutex_);
    Await(mutex_, [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return greeting_ || !status_.ok(); });
    RETURN_IF_ERROR(status_);
    return greeting_->offer().id();
  }
  ASSIGN_OR_RETURN(std::string id, device::NewNcclId(worker.stream));
  pb::NcclNote note;
  note.mutable_offer()->set_id(id);
  note.mutable_offer()->set_rail(worker.gpu.device().info().rail);
  note.mutable_offer()->set_slow(std::string(worker.gpu.support().nccl_speed.message()));
  Tell(note);
  return id;
}

// NCCL connects all of a pair's channels on first use, however small. This takes no turn, as the two ends
// could not agree on an order, and it runs even beside an engine, so that the link is ready before the pause.
// The session's deadline covers it.
absl::Status NcclLink::WarmUp(Worker& worker) {
  RETURN_IF_ERROR(Poll(Time::max(), [&] { return worker.communicator->Ready(); }).status());
  const auto [buffer, offset] = end_ == End::kSender ? Gpu::LinkSlot{worker.gpu.zeros(), 0} : worker.slot;
  RETURN_IF_ERROR(
      worker.group.emplace(worker.gpu, end_).Add({buffer, {{offset, Gpu::kWarmUpBytes}}}).status());
  return Exchange(worker, Time::max());
}

void NcclLink::ReportReady(const Gpu& gpu) const {
  mutex_.Lock();
  const pb::NcclNote other = *greeting_;
  const std::shared_ptr<LinkOwner> told = owner_;
  mutex_.Unlock();
  if (told == nullptr) return;
  if (!gpu.support().nccl_speed.ok()) {
    told->Degrade(gpu.support().nccl_speed);
  } else if (!other.offer().slow().empty()) {
    told->Degrade(Unavailable("at the sender, ", Clipped(other.offer().slow(), 1000)));
  }
  const int rail = gpu.device().info().rail;
  const bool sends = end_ == End::kSender;
  told->Ready(absl::StrCat(gpu::NetworkInWords(gpu.support().nccl_network), ", from rail ",
                           sends ? rail : other.offer().rail(), " to rail ",
                           sends ? other.hello().rail() : rail));
}

absl::Status NcclLink::ReceiveGroup(Worker& worker) {
  {
    absl::MutexLock lock(&mutex_);
    Await(mutex_, [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !queue_.empty() || !status_.ok(); });
  }
  RETURN_IF_ERROR(AwaitTurn(worker.gpu));
  // Another rank on this GPU has resumed since the query began. Only ending the link stops the sender.
  RETURN_IF_ERROR(Busy());
  RETURN_IF_ERROR(Gather(worker, kMostPartsInGroup));
  pb::NcclNote note;
  {
    absl::MutexLock lock(&mutex_);
    RETURN_IF_ERROR(status_);
    for (size_t i = 0; i < worker.group->parts(); ++i)
      *note.mutable_post()->add_parts() = queue_[i].part.Describe();
  }
  Tell(note);
  RETURN_IF_ERROR(Exchange(worker, Time::max()));  // The session has the deadline.
  RETURN_IF_ERROR(CopyHostBytes(*worker.group));
  Complete(worker, /*keep_turn=*/false);
  return absl::OkStatus();
}

absl::Status NcclLink::SendGroup(Worker& worker) {
  ASSIGN_OR_RETURN(size_t left, AwaitPost());
  RETURN_IF_ERROR(AwaitTurn(worker.gpu));
  // Half of what a receiver waits, so that those queued behind one that hangs are still served in time.
  const Time deadline = Clock::now() + patience_;
  // It takes several groups only if staging buffers are short. NCCL matches sends by their order alone.
  while (left > 0) {
    RETURN_IF_ERROR(Gather(worker, left));
    RETURN_IF_ERROR(CopyHostBytes(*worker.group));
    RETURN_IF_ERROR(Exchange(worker, deadline));
    left -= worker.group->parts();
    Complete(worker, /*keep_turn=*/left > 0);
  }
  return absl::OkStatus();
}

absl::StatusOr<size_t> NcclLink::AwaitPost() {
  absl::MutexLock lock(&mutex_);
  Await(mutex_, [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !posts_.empty() || !status_.ok(); });
  RETURN_IF_ERROR(status_);
  const pb::NcclPost post = std::move(posts_.front());
  posts_.pop_front();
  size_t matched = 0;
  for (const pb::NcclPost::Part& part : post.parts()) {
    Await(mutex_,
          [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return queue_.size() > matched || !status_.ok(); });
    RETURN_IF_ERROR(status_);
    if (!queue_[matched++].part.Matches(part))
      return Unavailable("the two ends of an NCCL link disagree on the size of a move.");
  }
  return matched;
}

absl::Status NcclLink::AwaitTurn(Gpu& gpu) {
  while (true) {
    std::shared_ptr<const void> turn =
        gpu.TakeTurn(end_ == End::kSender ? Gpu::Use::kSend : Gpu::Use::kReceive, Clock::now() + kTurnCheck);
    absl::MutexLock lock(&mutex_);
    RETURN_IF_ERROR(status_);
    turn_ = std::move(turn);
    if (turn_ != nullptr) return absl::OkStatus();
  }
}

absl::Status NcclLink::Gather(Worker& worker, size_t most) {
  std::vector<Part> parts;
  {
    absl::MutexLock lock(&mutex_);
    RETURN_IF_ERROR(status_);
    for (size_t i = 0; i < std::min(most, queue_.size()); ++i) parts.push_back(queue_[i].part);
  }
  Group& group = worker.group.emplace(worker.gpu, end_);
  for (const Part& part : parts) {
    ASSIGN_OR_RETURN(const bool added, group.Add(part));
    if (!added) break;
  }
  return absl::OkStatus();
}

// Host bytes are in the ledger, which goes at exit. So this thread holds them only here, outside NCCL.
absl::Status NcclLink::CopyHostBytes(const Group& group) const {
  std::vector<Bytes> hosts;
  {
    absl::MutexLock lock(&mutex_);
    RETURN_IF_ERROR(status_);
    for (size_t i = 0; i < group.parts(); ++i) hosts.push_back(queue_[i].host);
  }
  return group.CopyHostBytes(hosts);
}

absl::Status NcclLink::Exchange(Worker& worker, Time deadline) const {
  device::Communicator& communicator = *worker.communicator;
  RETURN_IF_ERROR(communicator.Post(worker.group->transfers()));
  // The stream is also idle before NCCL has queued its kernels, so that is asked first. After an error the
  // kernels may end without their bytes, so it is asked again afterwards.
  ASSIGN_OR_RETURN(const bool finished, Poll(deadline, [&] {
                     const absl::StatusOr<bool> ready = communicator.Ready();
                     return ready.value_or(false) ? worker.stream.Idle() : ready;
                   }));
  if (finished) return communicator.Ready().status();
  return Timeout("an NCCL send on ", worker.gpu.uuid(), " did not finish within ",
                 ToString(std::chrono::round<std::chrono::milliseconds>(patience_)), ".");
}

void NcclLink::Complete(Worker& worker, bool keep_turn) {
  const size_t parts = worker.group->parts();
  worker.group.reset();
  std::vector<Queued> finished;
  {
    absl::MutexLock lock(&mutex_);
    if (!status_.ok()) return;
    if (!keep_turn) turn_ = nullptr;
    for (; finished.size() < parts; queue_.pop_front()) finished.push_back(std::move(queue_.front()));
  }
  // Whoever hears that a move is done finds its buffers free.
  for (Queued& queued : finished) {
    if (const Done done = std::exchange(queued, {}).done) done();
  }
}

absl::StatusOr<bool> NcclLink::Poll(Time deadline, const std::function<absl::StatusOr<bool>()>& done) const {
  return device::PollUntil(deadline, [&]() -> absl::StatusOr<bool> {
    RETURN_IF_ERROR(status());
    return done();
  });
}

}  // namespace weightsync::transport::nccl
