// For a build that found no nvcc.

#include "agent/device/nccl.h"
#include "common/status.h"

namespace weightsync::device {
namespace {

absl::Status NoCuda() { return Unavailable("the agent was built without CUDA, as there was no nvcc."); }

}  // namespace

std::string BuiltWithCuda() { return ""; }
absl::StatusOr<std::string> DriverVersion() { return NoCuda(); }
absl::StatusOr<std::vector<DeviceInfo>> ListDevices() { return NoCuda(); }
absl::StatusOr<std::shared_ptr<Device>> OpenDevice(const std::string&, int64_t) { return NoCuda(); }

bool DriverIsBroken() { return false; }
absl::StatusOr<std::string> NcclVersion() { return NoCuda(); }
absl::StatusOr<std::string> NewNcclId(Stream&) { return NoCuda(); }
absl::StatusOr<std::unique_ptr<Communicator>> JoinNccl(Stream&, const std::string&, int, int) {
  return NoCuda();
}

}  // namespace weightsync::device
