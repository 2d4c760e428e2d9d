#include "agent/transport/rdma/progress.h"

#include <poll.h>
#include <pthread.h>

#include <algorithm>

#include "common/thread.h"

namespace weightsync::transport::rdma {
namespace {

// So that a flood of tasks cannot keep the rails from being polled.
constexpr int kTasksBetweenPolls = 64;
// A provider with no wait object is polled without a break for this long after any work, and then with naps
// that grow, so that a stalled peer does not cost a core.
constexpr Duration kSpin = std::chrono::milliseconds(1);
constexpr Duration kLongestNap = std::chrono::milliseconds(1);
// A provider's own timers, such as for sending again, need not wake its wait object.
constexpr Duration kLongestBusyWait = std::chrono::milliseconds(50);

}  // namespace

absl::Status Progress::Start() {
  absl::MutexLock lock(&mutex_);
  if (stopping_) return SyncEnded();
  if (thread_.joinable()) return absl::OkStatus();
  if (!mailbox_->Open())
    return Unavailable("the agent cannot open a descriptor for RDMA: ", ErrnoText(errno), ".");
  ASSIGN_OR_RETURN(thread_, StartThread("RDMA", [self = shared_from_this()] { self->Run(); }));
  return absl::OkStatus();
}

void Progress::Stop() {
  stopping_ = true;
  mailbox_->Post([] {});
}

void Progress::StopAndWait() {
  Stop();
  mutex_.Lock();
  std::jthread thread = std::move(thread_);
  mutex_.Unlock();
  if (thread.get_id() != std::this_thread::get_id()) return;  // Its destructor joins it.
  thread.detach();
  Finish();
}

void Progress::Attach(const std::shared_ptr<LinkEnd>& link, const Endpoints::Purpose& purpose) {
  if (stopping_) return link->End(SyncEnded());
  auto group =
      std::ranges::find_if(groups_, [&](const Group& each) { return each.endpoints->Serves(purpose); });
  if (group == groups_.end()) {
    const absl::Status opened = OpenGroup(purpose);
    CountEvictable();
    if (!opened.ok()) return link->End(opened);
    group = std::prev(groups_.end());
  }
  group->links.push_back(link);
  link->Begin(*group->endpoints);
}

absl::Status Progress::OpenGroup(const Endpoints::Purpose& purpose) {
  ASSIGN_OR_RETURN(std::vector<Device> devices, find_(purpose.local_host));
  // Opening is slow, and the ledger may want the room back meanwhile.
  if (!purpose.required) evictable_bytes_ += Endpoints::Footprint(devices);
  ASSIGN_OR_RETURN(std::unique_ptr<Endpoints> opened, Endpoints::Open(account_, purpose, std::move(devices)));
  groups_.push_back({std::move(opened)});
  return absl::OkStatus();
}

// Busy endpoints go too. Otherwise a call could fail for room that a smaller limit would never have let them
// take.
bool Progress::Evict(Need) {
  return evictable_bytes_.exchange(0) > 0 && mailbox_->Post([this] {
    CloseWhere([](const Group& group) {
      if (group.endpoints->evictable_bytes() == 0) return absl::OkStatus();
      return absl::CancelledError("the agent needed the memory of its RDMA endpoints.");
    });
  });
}

void Progress::Run() {
  pthread_setname_np(pthread_self(), "rdma");
  Time worked_at = Clock::now();
  while (!stopping_) {
    Pass pass{.worked = RunTasks()};
    CloseWhere([&](Group& group) { return Drive(group, pass); });
    if (pass.worked) {
      worked_at = Clock::now();
    } else {
      Sleep(pass, Clock::now() - worked_at);
    }
  }
  Finish();
}

bool Progress::RunTasks() {
  for (int count = 0; count < kTasksBetweenPolls; ++count) {
    const Mailbox::Task task = mailbox_->Take();
    if (task == nullptr) return count > 0;
    task();
  }
  return true;
}

absl::Status Progress::Drive(Group& group, Pass& pass) {
  Endpoints& endpoints = *group.endpoints;
  for (const std::unique_ptr<Rail>& rail : endpoints.rails()) {
    ASSIGN_OR_RETURN(const bool finished, rail->Poll());
    pass.worked |= finished;
  }
  const Time now = Clock::now();
  for (const std::shared_ptr<LinkEnd>& link : group.links)
    pass.deadline = std::min(pass.deadline, link->Advance(now));
  std::erase_if(group.links,
                [](const std::shared_ptr<LinkEnd>& link) { return link->endpoints() == nullptr; });

  const bool links_busy = std::ranges::any_of(group.links, &LinkEnd::busy);
  if (group.links.empty() || endpoints.ShouldClose(now, links_busy))
    return absl::CancelledError("the RDMA endpoints were closed, to take back the buffers of another link.");
  if (links_busy || endpoints.awaits_reads()) {
    for (const std::unique_ptr<Rail>& rail : endpoints.rails()) pass.busy.push_back(rail.get());
  }
  pass.deadline = std::min(pass.deadline, endpoints.deadline());
  return absl::OkStatus();
}

// With nothing in flight only a task can bring work, as a peer says so by a note before it connects or reads.
void Progress::Sleep(const Pass& pass, Duration since_work) {
  std::vector<pollfd> descriptors;
  const Time now = Clock::now();
  Time deadline = pass.deadline;
  for (const Rail* rail : pass.busy) {
    if (rail->wait_descriptor() >= 0) {
      if (!rail->ReadyToWait()) return;
      descriptors.push_back({rail->wait_descriptor(), POLLIN});
      deadline = std::min(deadline, now + kLongestBusyWait);
    } else {
      if (since_work < kSpin) return std::this_thread::yield();
      deadline = std::min(deadline, now + std::min(since_work / 16, kLongestNap));
    }
  }
  const int bell = mailbox_->FallAsleep();
  if (bell < 0) return;
  descriptors.push_back({bell, POLLIN});
  const timespec timeout = absl::ToTimespec(absl::FromChrono(std::max(deadline, now) - now));
  ppoll(descriptors.data(), descriptors.size(), deadline == Time::max() ? nullptr : &timeout, nullptr);
  mailbox_->WakeUp();
}

void Progress::CloseWhere(absl::FunctionRef<absl::Status(Group&)> cause_to_close) {
  const size_t closed = groups_.remove_if([&](Group& group) {
    const absl::Status cause = cause_to_close(group);
    if (cause.ok()) return false;
    for (const std::shared_ptr<LinkEnd>& link : group.links) link->End(cause);
    return true;
  });
  if (closed > 0) CountEvictable();
}

void Progress::CountEvictable() {
  int64_t bytes = 0;
  for (const Group& group : groups_) bytes += group.endpoints->evictable_bytes();
  evictable_bytes_ = bytes;
}

void Progress::Finish() {
  CloseWhere([](const Group&) { return SyncEnded(); });
  while (const Mailbox::Task task = mailbox_->Take(/*last=*/true)) task();
}

}  // namespace weightsync::transport::rdma
