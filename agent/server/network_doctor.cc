#include "agent/server/network_doctor.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "agent/server/commands.h"
#include "agent/server/gpu_registry.h"
#include "agent/server/self_test.h"
#include "agent/transport/probe.h"
#include "agent/transport/rdma/rdma.h"
#include "common/text.h"

namespace weightsync::server {
namespace {

// The last number in a file of the kernel's. Null if it has none that is positive.
Findings LastNumberIn(const std::string& path) {
  int64_t last = 0;
  std::ifstream file(path);
  for (int64_t number = 0; file >> number;) last = number;
  return last > 0 ? Findings(last) : Findings();
}

// Null if there is no limit.
Findings LockableBytes() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  __user_cap_data_struct held[_LINUX_CAPABILITY_U32S_3] = {};
  const bool exempt =
      syscall(SYS_capget, &header, held) == 0 && (held[0].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0;
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return exempt || limit.rlim_cur == RLIM_INFINITY ? Findings() : Findings(limit.rlim_cur);
}

std::string Size(const Findings& bytes, const char* otherwise) {
  return bytes.is_null() ? otherwise : HumanBytes(bytes);
}

std::string Text(const absl::Status& status) { return std::string(status.message()); }

Findings ExamineRdma(bool tls) {
  const transport::FabricFindings fabric = transport::ExamineFabric();
  if (!fabric.version.ok()) return {{"failure", Text(fabric.version.status())}};
  Findings rdma = {{"version", *fabric.version}, {"providers", fabric.providers}};
  rdma[fabric.rails.ok() ? "rails" : "failure"] =
      fabric.rails.ok() ? *fabric.rails : Text(fabric.rails.status());
  rdma["auto"] = !fabric.automatic.ok() ? "no: " + Text(fabric.automatic)
                 : tls                  ? "with --trusted-fabric"
                                        : "yes";
  return rdma;
}

}  // namespace

void PrintRow(const std::string& name, const std::string& value) {
  std::cout << absl::StrFormat("%-12s %s\n", name, value);
}

Findings ExamineNetwork(const transport::AgentTransport::Options& options) {
  Findings interfaces = Findings::array();
  for (const transport::Interface& each : transport::ListInterfaces()) {
    const std::string folder = "/sys/class/net/" + each.name;
    interfaces.push_back(
        {{"name", each.name},
         {"address", absl::StrCat(each.address, "/", each.prefix)},
         {"mtu", LastNumberIn(folder + "/mtu")},
         {"megabitsPerSecond", LastNumberIn(folder + "/speed")},
         {"chosen", std::ranges::count(options.interfaces, each.name, &transport::Interface::name) > 0}});
  }
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return {{"interfaces", interfaces},
          {"libfabric", ExamineRdma(options.credentials.secure())},
          {"limits",
           {{"lockedBytes", LockableBytes()},
            {"openFiles", files.rlim_max},
            {"tcpSendBytes", LastNumberIn("/proc/sys/net/ipv4/tcp_wmem")},
            {"tcpReceiveBytes", LastNumberIn("/proc/sys/net/ipv4/tcp_rmem")}}}};
}

void PrintNetwork(const Findings& network) {
  std::cout << "Interfaces\n";
  for (const Findings& each : network["interfaces"]) {
    std::vector<std::string> facts = {each["address"]};
    if (!each["megabitsPerSecond"].is_null())
      facts.push_back(absl::StrCat(each["megabitsPerSecond"].get<double>() / 1000, " Gbit/s"));
    if (!each["mtu"].is_null()) facts.push_back("MTU " + each["mtu"].dump());
    if (each["chosen"]) facts.emplace_back("chosen for weights");
    PrintRow("  " + each.value("name", ""), absl::StrJoin(facts, ", "));
  }
  const Findings& rdma = network["libfabric"];
  PrintRow("libfabric", rdma.value("version", "none: " + rdma.value("failure", "")));
  if (rdma.contains("version")) {
    PrintRow("  providers", rdma["providers"].empty()
                                ? "none"
                                : absl::StrJoin(rdma["providers"].get<std::vector<std::string>>(), "; "));
    PrintRow("  RDMA takes", rdma.value("rails", "none: " + rdma.value("failure", "")));
    PrintRow("  Auto", rdma["auto"]);
  }
  const Findings& limits = network["limits"];
  PrintRow("Limits",
           absl::StrCat("locked memory ", Size(limits["lockedBytes"], "unlimited"), "; open files ",
                        limits["openFiles"].dump(), "; TCP buffers ", Size(limits["tcpSendBytes"], "unknown"),
                        " to send and ", Size(limits["tcpReceiveBytes"], "unknown"), " to receive"));
}

absl::StatusOr<Findings> MeasureTransports(const transport::AgentTransport::Options& options,
                                           const std::string& peer) {
  static memory::Ledger& ledger = *new memory::Ledger(INT64_MAX / 2);  // It outlasts the links' threads.
  GpuRegistry gpus({true, {}, kSelfTestTimeout, ""});
  ASSIGN_OR_RETURN(const auto transport, transport::AgentTransport::Start(options));
  Findings transports;
  for (const pb::Transport by : {pb::HOST, pb::RDMA, pb::NCCL}) {
    Interrupt never;
    const absl::StatusOr<std::shared_ptr<Gpu>> gpu =
        by == pb::NCCL ? OpenFirstGpu(gpus, {Time::max(), never}) : std::shared_ptr<Gpu>();
    const absl::StatusOr<transport::Measurement> measured =
        gpu.ok() ? Measure(*transport, ledger, peer, by, *gpu) : gpu.status();
    Findings& found = transports[transport::NameOf(by)];
    found = measured.ok() ? Findings{{"bytesPerSecond", measured->bytes_per_second}, {"via", measured->via}}
                          : Findings{{"failure", Text(measured.status())}};
    if (measured.ok() && !measured->degraded.ok()) found["degraded"] = Text(measured->degraded);
  }
  return transports;
}

void PrintTransports(const std::string& peer, const Findings& transports) {
  std::cout << "From " << peer << "\n";
  for (const auto& [name, found] : transports.items()) {
    PrintRow("  " + name,
             found.contains("failure")
                 ? "none: " + found.value("failure", "")
                 : absl::StrFormat("%.2f Gbit/s, by %s%s", found["bytesPerSecond"].get<double>() * 8e-9,
                                   found.value("via", ""),
                                   found.contains("degraded") ? "; but " + found.value("degraded", "") : ""));
  }
}

}  // namespace weightsync::server
