#include "common/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <fstream>
#include <string>

#include "absl/strings/str_split.h"

namespace weightsync {
namespace {

namespace fs = std::filesystem;

// Zero where there is no quota: cgroup v2 then writes "max", and v1 writes -1.
int64_t QuotaCpus(const fs::path& folder) {
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream v2(folder / "cpu.max"); v2) {
    v2 >> quota >> period;
  } else {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? (quota + period - 1) / period : 0;
}

}  // namespace

int UsableCpus(const fs::path& root) {
  cpu_set_t mask;
  int64_t cpus =
      sched_getaffinity(0, sizeof(mask), &mask) == 0 ? CPU_COUNT(&mask) : std::thread::hardware_concurrency();
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    // A container may see only the end of its path, so every ancestor is tried, the mount included.
    for (fs::path group = fs::path(fields[2]).relative_path();; group = group.parent_path()) {
      if (const int64_t quota = QuotaCpus(root / "sys/fs/cgroup" / fields[1] / group)) {
        cpus = std::min(cpus, quota);
      }
      if (group.empty()) break;
    }
  }
  return static_cast<int>(std::max<int64_t>(1, cpus));
}

ThreadPool::ThreadPool(int threads) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
}

void ThreadPool::Submit(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  wake_.notify_one();
}

void ThreadPool::Work() {
  pthread_setname_np(pthread_self(), "pool");
  while (true) {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace weightsync
