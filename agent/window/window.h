#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "agent/gpu/gpu.h"
#include "agent/memory/ledger.h"

namespace weightsync::window {

// A ring of slots that the agent owns and one rank maps. The rank can write to it at any time, so a size or
// an index in a slot is copied out, and checked, before it is used.
class Window {
 public:
  // `owner` keeps the slots mapped and `descriptor` open. `gpu` is null if the slots are on the host.
  Window(std::shared_ptr<const void> owner, int descriptor, int64_t bytes, std::vector<std::byte*> slots,
         int64_t slot_bytes, std::shared_ptr<Gpu> gpu = nullptr)
      : gpu_(std::move(gpu)),
        owner_(std::move(owner)),
        descriptor_(descriptor),
        bytes_(bytes),
        slots_(std::move(slots)),
        slot_bytes_(slot_bytes) {}

  int descriptor() const { return descriptor_; }
  // The size of the whole mapping.
  int64_t bytes() const { return bytes_; }
  int slots() const { return static_cast<int>(slots_.size()); }
  // At least a block and its list.
  int64_t slot_bytes() const { return slot_bytes_; }
  std::byte* Slot(int index) const { return slots_[index]; }
  Gpu* gpu() const { return gpu_.get(); }
  const Device* device() const { return gpu_ != nullptr ? &gpu_->device() : nullptr; }
  const kernels::Kernels& kernels() const {
    return gpu_ != nullptr ? gpu_->kernels() : kernels::CpuKernels();
  }

 private:
  const std::shared_ptr<Gpu> gpu_;
  const std::shared_ptr<const void> owner_;
  const int descriptor_;
  const int64_t bytes_;
  const std::vector<std::byte*> slots_;
  const int64_t slot_bytes_;
};

// A sealed memfd, for a pool of `cpus` threads. Under a tight memory limit it has fewer and smaller slots. A
// rank on a GPU gets larger ones, as each batch costs it a launch and a wait.
absl::StatusOr<std::unique_ptr<Window>> CreateHostWindow(const Account& account, const std::string& owner,
                                                         int cpus, bool for_gpu = false);

// A host window's size for a rank on the CPU, if memory is not tight.
int64_t HostWindowBytes(int cpus);

// An allocation of CUDA's virtual memory API. If the GPU is nearly full, its slots are smaller.
absl::StatusOr<std::unique_ptr<Window>> CreateDeviceWindow(const std::shared_ptr<Gpu>& gpu, int slots);

}  // namespace weightsync::window
