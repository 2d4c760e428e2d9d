#include <iostream>

#include "absl/strings/str_format.h"
#include "agent/device/nccl.h"
#include "agent/gpu/nccl_network.h"
#include "agent/kernels/kernels.h"
#include "agent/server/commands.h"
#include "agent/server/network_doctor.h"
#include "agent/server/self_test.h"
#include "common/protocol.h"
#include "common/text.h"
#include "common/thread.h"
#include "nlohmann/json.hpp"

namespace weightsync::server {
namespace {

Findings Library(const absl::StatusOr<std::string>& version) {
  return version.ok() ? Findings{{"version", *version}}
                      : Findings{{"failure", std::string(version.status().message())}};
}

Findings Diagnose(const device::DeviceInfo& device) {
  SelfTestResults results = RunSelfTest(device.uuid, kSelfTestTimeout);
  Findings gpu = {{"uuid", device.uuid}, {"name", device.name}, {"capability", device.capability}};
  for (const char* check : kGpuChecks)
    gpu["checks"][check] = results[check].ok() ? "ok" : std::string(results[check].message());
  gpu["ncclNetwork"] = results.nccl_network;
  if (!results.nccl_speed.ok()) gpu["ncclWarning"] = std::string(results.nccl_speed.message());
  gpu["window"] = results["windows"].ok() ? "device" : "host";
  gpu["transport"] = results["windows"].ok() && results["nccl"].ok() ? "NCCL" : "Host";
  return gpu;
}

void PrintFindings(const Findings& findings) {
  PrintRow("Agent", findings["release"]);
  PrintRow("CPU kernels", findings["cpuKernels"]);
  const std::string cuda = findings["builtWithCuda"];
  PrintRow("GPU kernels", cuda.empty() ? "left out of this build" : "CUDA " + cuda);
  for (const auto& [name, key] : {std::pair("Driver", "driver"), std::pair("NCCL", "nccl")})
    PrintRow(name, findings[key].value("version", "none: " + findings[key].value("failure", "")));
  if (findings["gpus"].empty())
    PrintRow("GPUs", device::DriverIsBroken()
                         ? "unknown, as the driver does not work."
                         : "none. There is no GPU, so ranks use host windows and the host transport.");
  for (const Findings& gpu : findings["gpus"]) {
    std::cout << absl::StrFormat("%s (%s, sm_%d)\n", gpu.value("uuid", ""), gpu.value("name", ""),
                                 gpu.value("capability", 0));
    for (const char* check : kGpuChecks) PrintRow(absl::StrCat("  ", check), gpu["checks"][check]);
    if (const std::string network = gpu["ncclNetwork"]; !network.empty())
      PrintRow("  NCCL uses",
               weightsync::gpu::NetworkInWords(network) +
                   (gpu.contains("ncclWarning") ? ", but " + gpu.value("ncclWarning", "") : ""));
    PrintRow("  Auto takes", absl::StrCat(gpu.value("window", ""), " windows and the ",
                                          gpu.value("transport", ""), " transport"));
  }
}

}  // namespace

absl::Status Doctor(const ServeOptions& options, const std::string& peer, bool json) {
  ASSIGN_OR_RETURN(const transport::AgentTransport::Options network, TransportOptions(options));
  if (!peer.empty()) RETURN_IF_ERROR(HostPort::Parse(peer).status());
  const absl::StatusOr<std::vector<device::DeviceInfo>> devices = device::ListDevices();
  Findings findings = {{"release", kRelease},
                       {"cpuKernels", kernels::CpuKernels().name()},
                       {"builtWithCuda", device::BuiltWithCuda()},
                       {"driver", Library(devices.ok() ? device::DriverVersion() : devices.status())},
                       {"nccl", Library(device::NcclVersion())},
                       {"gpus", Findings::array()}};
  const std::vector<device::DeviceInfo> found = devices.value_or(std::vector<device::DeviceInfo>());
  std::vector<Findings> gpus(found.size());
  RETURN_IF_ERROR(
      RunSideBySide("a GPU's self-test", found.size(), [&](size_t i) { gpus[i] = Diagnose(found[i]); }));
  int64_t failed = device::DriverIsBroken() ? 1 : 0;
  for (const Findings& gpu : gpus) {
    findings["gpus"].push_back(gpu);
    for (const Findings& result : gpu["checks"]) failed += result == "ok" ? 0 : 1;
  }
  findings["network"] = ExamineNetwork(network);
  if (!peer.empty()) {
    ASSIGN_OR_RETURN(findings["transports"], MeasureTransports(network, peer));
    failed += findings["transports"]["Host"].contains("failure") ? 1 : 0;
  }
  if (json) {
    std::cout << findings.dump(2, ' ', false, Findings::error_handler_t::replace) << "\n";
  } else {
    PrintFindings(findings);
    PrintNetwork(findings["network"]);
    if (!peer.empty()) PrintTransports(peer, findings["transports"]);
  }
  return failed == 0 ? absl::OkStatus() : Unavailable(Counted(failed, "check"), " failed.");
}

}  // namespace weightsync::server
