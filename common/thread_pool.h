#pragma once

#include <condition_variable>
#include <deque>
#include <filesystem>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace weightsync {

// How many CPUs this process can keep busy: its affinity mask, capped by the CPU quotas of its cgroup
// and their ancestors. `root` stands for "/".
int UsableCpus(const std::filesystem::path& root = "/");

// Runs CPU work. A task must not wait for another task or for the network.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  // Finishes the queued tasks first.
  ~ThreadPool();

  int size() const { return static_cast<int>(threads_.size()); }
  void Submit(std::function<void()> task);

 private:
  void Work();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> tasks_;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace weightsync
