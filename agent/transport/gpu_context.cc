#include "agent/transport/gpu_context.h"

namespace weightsync::transport {

std::shared_ptr<GpuContext> GpuContexts::Take(const std::shared_ptr<Gpu>& gpu) {
  absl::MutexLock lock(&mutex_);
  std::erase_if(gpus_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<GpuContext> context = gpus_[gpu.get()].lock();
  if (context == nullptr) gpus_[gpu.get()] = context = std::make_shared<GpuContext>(gpu);
  return context;
}

std::vector<std::shared_ptr<GpuContext>> GpuContexts::All() const {
  std::vector<std::shared_ptr<GpuContext>> all;
  absl::MutexLock lock(&mutex_);
  for (const auto& [gpu, held] : gpus_) {
    if (std::shared_ptr<GpuContext> context = held.lock()) all.push_back(std::move(context));
  }
  return all;
}

}  // namespace weightsync::transport
