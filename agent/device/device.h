#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "common/clock.h"
#include "common/descriptor.h"
#include "common/status.h"

namespace weightsync::device {

class Device;

// An address in a device's memory or, with no device, in the host's.
struct Place {
  const std::byte* data;
  const Device* device = nullptr;
};

enum class DeviceTag { kWindow, kBuffer, kScratch };
inline constexpr DeviceTag kDeviceTags[] = {DeviceTag::kWindow, DeviceTag::kBuffer, DeviceTag::kScratch};
inline const char* ToString(DeviceTag tag) {
  return tag == DeviceTag::kWindow ? "window" : tag == DeviceTag::kBuffer ? "cargo" : "scratch";
}

// An allocation, which keeps its device open. No stream may be using it when it is destroyed.
class DeviceMemory {
 public:
  virtual ~DeviceMemory() = default;

  // The host cannot read or write there.
  virtual std::byte* data() const = 0;
  virtual int64_t bytes() const = 0;
  virtual const Device& device() const = 0;
  // Only for DeviceTag::kWindow. The memory is not freed while any copy of the descriptor is open.
  virtual absl::StatusOr<Descriptor> Export() const = 0;
  // Lets copies from or to `peer` bypass the host, if the two GPUs have peer access.
  virtual void ShareWith(const Device& peer) = 0;
};

// A queue of work on one device, used from one thread at a time. Its methods return before the work is done.
// A failure becomes the device's status, and from then on nothing is queued.
class Stream {
 public:
  virtual ~Stream() = default;

  // One of the places is on this stream's device.
  virtual void Copy(Place to, Place from, int64_t bytes) = 0;
  // One of the places is on this stream's device, and the other on the host.
  virtual void CopyRows(Place to, int64_t to_pitch, Place from, int64_t from_pitch, int64_t row_bytes,
                        int64_t rows) = 0;
  virtual void Zero(std::byte* data, int64_t bytes) = 0;
  // Launches the kernel that the device has loaded. It takes one argument, which is copied.
  virtual void Launch(int64_t blocks, int threads, const void* argument) = 0;

  virtual absl::StatusOr<bool> Idle() = 0;
  // Waits until it is idle. If that takes unreasonably long, the device has failed.
  virtual absl::Status Finish() = 0;
  // Makes its device the thread's current one, and gives the driver's handle.
  virtual void* Enter() = 0;
};

struct DeviceInfo {
  std::string uuid;  // As nvidia-smi prints it. Ordinals differ between containers.
  std::string name;
  int capability = 0;  // 90 is sm_90.
  // Its place in PCI order, among the GPUs that this process sees. On nodes that are built alike, the GPUs
  // in one place have their network cards on one switch.
  int rail = 0;
};

// A GPU on which this process has a context. Thread-safe.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  // The first failure of any stream.
  virtual absl::Status status() const = 0;

  // At least `bytes`, with unknown contents. A refusal, by the limit or the driver, does no harm.
  virtual absl::StatusOr<std::shared_ptr<DeviceMemory>> Allocate(DeviceTag tag, int64_t bytes) = 0;
  // Maps an exported allocation of `bytes`, as a rank would. The self-test uses it.
  virtual absl::StatusOr<std::shared_ptr<DeviceMemory>> Import(int descriptor, int64_t bytes) = 0;
  virtual int64_t limit() const = 0;
  virtual int64_t Held(DeviceTag tag) const = 0;

  // Pins whole pages for all devices, until the result is dropped. They stay mapped for that long.
  virtual absl::StatusOr<std::shared_ptr<const void>> Pin(std::byte* data, int64_t bytes) = 0;
  virtual int64_t pinned() const = 0;

  // Loads the named kernel from a fatbin. Call it once, before any launch.
  virtual absl::Status Load(const void* image, const char* kernel) = 0;
  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream() = 0;
};

inline absl::StatusOr<std::shared_ptr<DeviceMemory>> AllocateZeros(Device& device, DeviceTag tag,
                                                                   int64_t bytes) {
  ASSIGN_OR_RETURN(std::shared_ptr<DeviceMemory> memory, device.Allocate(tag, bytes));
  ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, device.NewStream());
  stream->Zero(memory->data(), memory->bytes());
  RETURN_IF_ERROR(stream->Finish());
  return memory;
}

// The first of these calls loads the driver: WEIGHTSYNC_CUDA_LIBRARY, else libcuda.so.1. Only OpenDevice
// makes a context.

// The newest CUDA that the driver supports, such as "13.0".
absl::StatusOr<std::string> DriverVersion();
absl::StatusOr<std::vector<DeviceInfo>> ListDevices();
// Whether there is a driver that does not work, as opposed to no driver or no GPU.
bool DriverIsBroken();
// `limit` bounds what Allocate grants.
absl::StatusOr<std::shared_ptr<Device>> OpenDevice(const std::string& uuid, int64_t limit);

// The CUDA that the kernels were compiled with, or "" if the build left them out.
std::string BuiltWithCuda();

// Asks until the answer is true or an error, and gives false at the deadline. The driver's own waits have no
// deadline. Most work takes microseconds, so it spins before it sleeps.
template <typename Question>
absl::StatusOr<bool> PollUntil(Time deadline, const Question& done) {
  constexpr std::chrono::microseconds kSpin(500);
  constexpr std::chrono::milliseconds kLongestNap(5);
  for (const Time start = Clock::now();;) {
    const Time now = Clock::now();
    if (absl::StatusOr<bool> answer = done(); !answer.ok() || *answer || now >= deadline) return answer;
    if (now - start < kSpin) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Duration>((now - start) / 16, kLongestNap));
    }
  }
}

}  // namespace weightsync::device

namespace weightsync {
using device::ToString;
}  // namespace weightsync
