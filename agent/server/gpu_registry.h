#pragma once

#include <string>

#include "agent/gpu/gpu.h"
#include "common/metrics.h"

namespace weightsync::server {

// Sets what NCCL and the driver read from the environment. Call it before any thread starts.
void PrepareGpuEnvironment();

// Opens each GPU when a rank first names it, and once it has passed its self-test.
class GpuRegistry final : public gpu::Gpus {
 public:
  struct Options {
    bool enabled = true;
    gpu::GpuLimits limits;
    Duration self_test_timeout;
    // A file with the output of `doctor --json`. The GPUs that it lists are not tested again.
    std::string self_test_results;
  };

  explicit GpuRegistry(const Options& options);
  ~GpuRegistry() override;

  std::shared_ptr<const Opening> Open(const std::string& uuid) override;
  void Collect(Scrape& scrape) const;

 private:
  struct State;

  // Shared with the threads that open GPUs, which nobody waits for.
  const std::shared_ptr<State> state_;
};

}  // namespace weightsync::server
