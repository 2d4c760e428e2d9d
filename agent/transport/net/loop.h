#pragma once

#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/post.hpp>
#include <set>

#include "agent/transport/net/connection.h"

namespace weightsync::transport {

// One of a reactor's threads. Connections hold it, so it lasts until the last of them is dropped.
class Loop {
 public:
  asio::io_context& context() { return context_; }

  // Once the loop has stopped, the task is dropped.
  template <typename Task>
  void Post(Task task) {
    absl::ReaderMutexLock lock(&mutex_);
    if (!stopped_) asio::post(context_, std::move(task));
  }

  // Returns once Stop has been called, and every connection has failed what it had pending.
  void Run() { context_.run(); }
  void Stop() {
    absl::MutexLock lock(&mutex_);
    if (std::exchange(stopped_, true)) return;
    asio::post(context_, [this] {
      while (!open.empty()) (*open.begin())->Shut(absl::CancelledError("the agent is shutting down."));
    });
    work_.reset();
  }

  struct Member {
    virtual ~Member() = default;
    // On the loop's thread. It takes itself out of `open`.
    virtual void Shut(const absl::Status& cause) = 0;
  };
  std::set<std::shared_ptr<Member>> open;  // For the loop's thread alone.

 private:
  // Told that it has one thread, it would let tasks from other threads overtake that one's.
  asio::io_context context_;
  asio::executor_work_guard<asio::io_context::executor_type> work_{context_.get_executor()};
  absl::Mutex mutex_;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace weightsync::transport
