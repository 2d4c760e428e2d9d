#include "agent/executor/cuda/driver.h"

#include <fcntl.h>
#include <unistd.h>

#include <charconv>

namespace weightsync::executor {
namespace {

std::string UuidText(const CUuuid& uuid) {
  std::string text = "GPU-";
  for (const unsigned char byte : uuid.bytes)
    text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  for (const int dash : {24, 20, 16, 12}) text.insert(dash, 1, '-');
  return text;
}

}  // namespace

Driver::Driver(const DriverLookup& lookup) : lookup_(lookup) { cuInit(0); }

CUdevice Driver::DeviceAt(int ordinal) const {
  CUdevice device = 0;
  cuDeviceGet(&device, ordinal);
  return device;
}

void* Driver::Find(const char* symbol) const {
  void* const found = lookup_.find(lookup_.library, symbol);
  if (found == nullptr) throw Failure(std::string("NVIDIA's driver is too old: it has no ") + symbol + ".");
  return found;
}

void Driver::Check(const char* name, CUresult result) const {
  if (result == CUDA_SUCCESS) return;
  const char* error = nullptr;
  const char* text = nullptr;
  if (cuGetErrorName.Try(result, &error) != CUDA_SUCCESS ||
      cuGetErrorString.Try(result, &text) != CUDA_SUCCESS)
    throw Failure(std::string(name) + " failed with error " + std::to_string(result) + ".");
  throw Failure(std::string(name) + " failed with " + error + " (" + text + ").");
}

Cleanup::~Cleanup() {
  try {
    const Context::Scope scope(*context_);
    for (; !calls_.empty(); calls_.pop_back()) calls_.back()();
  } catch (const Failure&) {  // NOLINT(bugprone-empty-catch)
    // The driver has shut down, as it does at exit, and has taken everything back itself.
  }
}

int NumaNodeOf(const std::string& devices, std::string bus_id) {
  for (char& digit : bus_id) {
    if (digit >= 'A' && digit <= 'F') digit += 'a' - 'A';
  }
  const int file = open((devices + "/" + bus_id + "/numa_node").c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return -1;
  char text[16];
  const ssize_t size = read(file, text, sizeof(text));
  close(file);
  int node = -1;
  if (size > 0) std::from_chars(text, text + size, node);
  return node;
}

GpuIdentity IdentifyGpu(const DriverLookup& driver, int ordinal) {
  const Driver cu(driver);
  const CUdevice device = cu.DeviceAt(ordinal);
  CUuuid uuid;
  cu.cuDeviceGetUuid_v2(&uuid, device);
  char bus_id[32] = {};
  const bool on_a_bus = cu.cuDeviceGetPCIBusId.Try(bus_id, sizeof(bus_id) - 1, device) == CUDA_SUCCESS;
  return {UuidText(uuid), on_a_bus ? NumaNodeOf("/sys/bus/pci/devices", bus_id) : -1};
}

}  // namespace weightsync::executor
