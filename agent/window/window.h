#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "agent/gpu/gpu.h"
#include "agent/memory/ledger.h"

namespace weightsync {

// A ring of slots that the agent owns and one rank maps. The rank can write to it at any time, so a size or
// an index in a slot is copied out, and checked, before it is used.
class Window {
 public:
  virtual ~Window() = default;

  virtual int descriptor() const = 0;
  // The size of the whole mapping.
  virtual int64_t bytes() const = 0;
  virtual int slots() const = 0;
  // At least a block and its list.
  virtual int64_t slot_bytes() const = 0;
  virtual std::byte* Slot(int index) const = 0;
  // Null if the slots are on the host.
  virtual Gpu* gpu() const = 0;

  const Device* device() const { return gpu() != nullptr ? &gpu()->device() : nullptr; }
  const Kernels& kernels() const { return gpu() != nullptr ? gpu()->kernels() : CpuKernels(); }
};

// A sealed memfd, for a pool of `cpus` threads. Under a tight memory limit it has fewer and smaller slots. A
// rank on a GPU gets larger ones, as each batch costs it a launch and a wait.
absl::StatusOr<std::unique_ptr<Window>> CreateHostWindow(const Account& account, const std::string& owner,
                                                         int cpus, bool for_gpu = false);

// A host window's size for a rank on the CPU, if memory is not tight.
int64_t HostWindowBytes(int cpus);

// An allocation of CUDA's virtual memory API. If the GPU is nearly full, its slots are smaller.
absl::StatusOr<std::unique_ptr<Window>> CreateDeviceWindow(const std::shared_ptr<Gpu>& gpu, int slots);

}  // namespace weightsync
