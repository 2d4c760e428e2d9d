#pragma once

#include <string>

#include "absl/status/status.h"

// Which GPUs have an engine generating on them, over all syncs. Kernels of different processes take turns on
// a GPU, so a transfer there would stall the engine. GPUs go by UUID, because a rank can be generating on one
// before the agent has opened it.
namespace weightsync::gpu {

// Whether one engine rank is generating, and where. Used from one thread at a time.
class Generation {
 public:
  Generation() = default;
  ~Generation() { Set(false); }
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;

  // `uuid` is empty for a rank on the CPU.
  void MoveTo(const std::string& uuid);
  void Set(bool generating);

 private:
  std::string uuid_;
  bool generating_ = false;
};

// Fails with kPermissionDenied while any engine rank is generating on that GPU. Thread-safe.
absl::Status CheckNotGenerating(const std::string& uuid);

}  // namespace weightsync::gpu
