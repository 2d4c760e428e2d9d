#pragma once

#include <map>
#include <memory>
#include <vector>

#include "agent/gpu/gpu.h"
#include "common/interrupt.h"

namespace weightsync::transport {

// One sync's use of one GPU. Thread-safe.
class GpuContext {
 public:
  explicit GpuContext(std::shared_ptr<Gpu> gpu) : gpu_(std::move(gpu)) {}
  ~GpuContext() { left_->Raise(absl::CancelledError("the sync has left " + gpu_->uuid() + ".")); }

  const std::shared_ptr<Gpu>& gpu() const { return gpu_; }
  // Is raised when the context ends. Its links end with it.
  const std::shared_ptr<Interrupt>& left() const { return left_; }

 private:
  const std::shared_ptr<Gpu> gpu_;
  const std::shared_ptr<Interrupt> left_ = std::make_shared<Interrupt>();
};

// The GPUs that one sync uses on this node. Thread-safe.
class GpuContexts {
 public:
  // The context lasts as long as anything holds it.
  std::shared_ptr<GpuContext> Take(const std::shared_ptr<Gpu>& gpu);
  std::vector<std::shared_ptr<GpuContext>> All() const;

 private:
  mutable absl::Mutex mutex_;
  std::map<const Gpu*, std::weak_ptr<GpuContext>> gpus_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::transport
