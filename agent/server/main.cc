#include <CLI/CLI.hpp>
#include <iostream>

#include "agent/device/watchdog.h"
#include "agent/server/commands.h"
#include "agent/server/gpu_registry.h"
#include "agent/server/self_test.h"
#include "agent/transport/rdma/rdma.h"
#include "common/log.h"
#include "common/process.h"
#include "common/protocol.h"

namespace weightsync::server {
namespace {

int Main(int argc, char** argv) {
  CLI::App app("The WeightSync node agent. When it is serving, it prints its addresses as one line of JSON.",
               "weightsync-agent");
  app.set_version_flag("--version", kRelease);
  app.option_defaults()->always_capture_default();

  ServeOptions serve;
  LogOptions log;
  app.add_option("--socket", serve.socket, "The Unix socket for this node's ranks");
  app.add_option("--socket-mode", serve.socket_mode, "Its permissions. 0660 lets the agent's group in");
  app.add_option("--listen", serve.listen, "host:port for other agents and the operator");
  CLI::Option* tls =
      app.add_option("--tls-dir", serve.tls_dir, "A folder with tls.crt, tls.key and ca.crt, for mutual TLS");
  app.add_flag("--plaintext", serve.plaintext,
               "Without TLS, trust every user and the whole network. Default: only this user, on loopback")
      ->excludes(tls);
  app.add_flag("--trusted-fabric", serve.trusted_fabric,
               "With TLS, let transport Auto use RDMA and NCCL, which do not encrypt");
  const auto add_tcp_options = [&serve](CLI::App& to) {
    to.add_option("--interfaces", serve.interfaces,
                  "Those that TCP sends weights by, such as eth1,ib*. Default: as for --listen")
        ->delimiter(',')
        ->default_str("");
    to.add_option("--tcp-connections", serve.tcp_connections,
                  "For each stream of weights, over all the interfaces")
        ->check(CLI::Range(1, transport::kMostTcpConnections));
  };
  add_tcp_options(app);
  app.add_option("--node-name", serve.node_name, "This Kubernetes node. Ranks must then prove their pod");
  app.add_option("--service-account-dir", serve.service_account_dir,
                 "A folder with token and ca.crt, for the API server");
  app.add_option("--metrics-listen", serve.metrics_listen, "host:port for /metrics, /healthz and /readyz");
  app.add_option("--state-dir", serve.state_dir,
                 "Keeps the configuration and version numbers across restarts");
  app.add_option("--memory-limit", serve.memory_limit,
                 "Host memory for all syncs, such as 64Gi. Default: half the machine's");
  app.add_option("--cgroup-dir", serve.cgroup_dir, "The cgroup whose memory limit applies. Default: its own");
  app.add_option("--node-allocatable", serve.node_allocatable,
                 "The agent takes no memory while the machine uses more than this. Default: all of it");
  app.add_option("--meminfo", serve.meminfo)->group("");  // For tests.
  app.add_option("--gpu", serve.gpu,
                 "off: never load the driver, and serve ranks on GPUs through host memory")
      ->check(CLI::IsMember({"auto", "off"}));
  app.add_option("--device-memory-limit", serve.device_memory_limit,
                 "What the agent may allocate on each GPU");
  app.add_option("--nccl-links", serve.nccl_links, "The most NCCL communicators on each GPU")
      ->check(CLI::Range(1, 1024));
  app.add_option("--gpu-watchdog", serve.gpu_watchdog,
                 "Exit if a call into the driver or NCCL takes this many seconds")
      ->check(CLI::Range(1, 86400));
  // For scripts/gpu-check, which starts dozens of agents on GPUs that it has just tested.
  app.add_option("--self-test-results", serve.self_test_results)
      ->envname("WEIGHTSYNC_SELF_TEST_RESULTS")
      ->group("");
  app.add_option("--threads", serve.threads, "Threads for kernels. 0: the CPUs that the process may use")
      ->check(CLI::Range(0, 1024));
  app.add_option("--simd", serve.simd, "The kernels' instructions, such as AVX2. Default: the CPU's best")
      ->envname("WEIGHTSYNC_SIMD");
  app.add_option("--link-rate", serve.link_rate,
                 "Bytes a second to other nodes, such as 3G, for choosing whole pieces. Default: measured");
  app.add_option("--parent", serve.parent, "Exit when this process is no longer the parent")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--log-level", log.level)->check(CLI::IsMember({"info", "warning", "error"}));
  app.add_option("--log-format", log.format)->check(CLI::IsMember({"json", "text"}));

  ConfigureOptions configure;
  CLI::App* command = app.add_subcommand("configure", "Tell running agents which syncs they serve");
  command->add_option("--agents", configure.agents, "Their addresses. The first one coordinates new syncs")
      ->delimiter(',')
      ->required();
  CLI::Option* file = command->add_option("-f,--file", configure.file,
                                          "A JSON object of specs by sync name; - is standard input");
  command->add_flag("--merge", configure.merge, "Keep the syncs that the file leaves out");
  command->add_option("--delete", configure.remove, "Only delete this sync")->excludes(file);
  command->add_option("--tls-dir", configure.tls_dir,
                      "A folder with the operator's tls.crt, tls.key and ca.crt");
  command->add_option("--generation", configure.generation,
                      "Agents refuse an older one. 0: the time in microseconds");

  CLI::App* observe = app.add_subcommand("observe")->group("");  // For `weightsync status`.
  observe->add_option("--agents", configure.agents)->delimiter(',')->required();
  observe->add_option("--tls-dir", configure.tls_dir);
  CLI::App* plan = app.add_subcommand("plan")->group("");  // For `weightsync plan`.

  bool json = false;
  CLI::App* doctor =
      app.add_subcommand("doctor", "Test this machine's GPUs and network, and say which paths they allow");
  std::string peer;
  doctor->add_option("--peer", peer, "host:port of a running agent, to measure each transport from");
  tls =
      doctor->add_option("--tls-dir", serve.tls_dir, "A folder with an agent's tls.crt, tls.key and ca.crt");
  doctor->add_flag("--plaintext", serve.plaintext, "The peer has --plaintext")->excludes(tls);
  add_tcp_options(*doctor);
  doctor->add_flag("--json", json, "Print JSON");

  std::string uuid;
  CLI::App* self_test = app.add_subcommand("self-test")->group("");  // The agent runs it.
  self_test->add_option("uuid", uuid)->required();

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kExitBadInput;
  }
  PrepareGpuEnvironment();
  transport::PrepareFabricEnvironment();
  device::Watchdog::SetLimit(serve.gpu_watchdog);
  StartLogging("weightsync-agent", log);
  if (self_test->parsed()) SelfTestMain(uuid);
  if (observe->parsed()) return ExitCode(PrintOverview(configure));
  if (plan->parsed()) return ExitCode(DryRun());
  if (doctor->parsed()) return ExitCode(Doctor(serve, peer, json));
  return ExitCode(command->parsed() ? Configure(configure) : Serve(serve));
}

}  // namespace
}  // namespace weightsync::server

int main(int argc, char** argv) {
  try {
    return weightsync::server::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
