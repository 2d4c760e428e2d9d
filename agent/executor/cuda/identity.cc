// Which GPU an ordinal stands for.

#include <fcntl.h>
#include <unistd.h>

#include <charconv>

#include "agent/executor/cuda/driver.h"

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
