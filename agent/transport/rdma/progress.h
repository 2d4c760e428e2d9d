#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <thread>
#include <vector>

#include "agent/transport/rdma/link_end.h"

namespace weightsync::transport::rdma {

// The one thread that makes a sync's calls into libfabric, for all its links. It opens endpoints for the
// first link that needs them, and closes them after the last. It sleeps whenever the provider can wake it, or
// nothing is in flight. The public methods are thread-safe, unless they say otherwise.
class Progress final : public memory::Evictable, public std::enable_shared_from_this<Progress> {
 public:
  Progress(Account account, DeviceFinder find) : account_(std::move(account)), find_(std::move(find)) {}

  // Starts the thread, unless it is running.
  absl::Status Start();
  // Fails every link and closes the endpoints, soon.
  void Stop();
  // The same, but nothing is left in the ledger when it returns. Even a task may call it.
  void StopAndWait();

  const std::shared_ptr<Mailbox>& mailbox() const { return mailbox_; }
  // Only in a task.
  void Attach(const std::shared_ptr<LinkEnd>& link, const Endpoints::Purpose& purpose);

  int64_t EvictableBytes(Need) const override { return evictable_bytes_; }
  bool Evict(Need) override;

  static absl::Status SyncEnded() { return absl::CancelledError("the sync has ended on this node."); }

 private:
  struct Group {
    std::unique_ptr<Endpoints> endpoints;
    std::vector<std::shared_ptr<LinkEnd>> links;
  };
  // What one pass over the endpoints found.
  struct Pass {
    bool worked = false;
    std::vector<const Rail*> busy;
    Time deadline = Time::max();
  };

  absl::Status OpenGroup(const Endpoints::Purpose& purpose);
  void Run();
  bool RunTasks();
  // Returns why the endpoints must close, if they must.
  absl::Status Drive(Group& group, Pass& pass);
  void Sleep(const Pass& pass, Duration since_work);
  void CloseWhere(absl::FunctionRef<absl::Status(Group&)> cause_to_close);
  void CountEvictable();
  void Finish();

  const Account account_;
  const DeviceFinder find_;
  const std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();
  std::atomic<bool> stopping_ = false;
  std::atomic<int64_t> evictable_bytes_ = 0;
  absl::Mutex mutex_;
  std::jthread thread_ ABSL_GUARDED_BY(mutex_);
  std::list<Group> groups_;  // The thread's own.
};

}  // namespace weightsync::transport::rdma
