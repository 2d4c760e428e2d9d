#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "agent/server/commands.h"
#include "common/protocol.h"

namespace weightsync {
namespace {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;

int Main(int argc, char** argv) {
  CLI::App app("The WeightSync node agent. When it is serving, it prints its addresses as one line of JSON.",
               "weightsync-agent");
  app.set_version_flag("--version", kRelease);
  app.option_defaults()->always_capture_default();

  ServeOptions serve;
  std::string log_level = "info";
  app.add_option("--socket", serve.socket, "The Unix socket for this node's ranks");
  app.add_option("--listen", serve.listen, "host:port for other agents. It is not authenticated");
  app.add_option("--metrics-listen", serve.metrics_listen, "host:port for /metrics, /healthz and /readyz");
  app.add_option("--state-dir", serve.state_dir,
                 "Keeps the configuration and version numbers across restarts");
  app.add_option("--memory-limit", serve.memory_limit,
                 "Host memory for all syncs, such as 64Gi. Default: half the machine's");
  app.add_option("--threads", serve.threads, "Threads for kernels. 0: the CPUs that the process may use")
      ->check(CLI::Range(0, 1024));
  app.add_option("--parent", serve.parent, "Exit when this process is no longer the parent")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--log-level", log_level)->check(CLI::IsMember({"info", "warning", "error"}));

  ConfigureOptions configure;
  CLI::App* command = app.add_subcommand("configure", "Tell running agents all the syncs that they serve");
  command->add_option("--agents", configure.agents, "Their addresses. The first one coordinates")
      ->delimiter(',')
      ->required();
  command->add_option("-f,--file", configure.file,
                      "A JSON object of specs by sync name; - is standard input");
  command->add_option("--generation", configure.generation,
                      "Agents refuse an older one. 0: the time in microseconds");

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadInput;
  }
  spdlog::set_default_logger(spdlog::stderr_logger_mt("weightsync-agent"));
  spdlog::set_level(spdlog::level::from_str(log_level));

  const absl::Status status = command->parsed() ? Configure(configure) : Serve(serve);
  if (status.ok()) return 0;
  std::cerr << status.message() << "\n";
  return absl::IsInvalidArgument(status) ? kBadInput : kFailed;
}

}  // namespace
}  // namespace weightsync

int main(int argc, char** argv) {
  try {
    return weightsync::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return weightsync::kFailed;
  }
}
