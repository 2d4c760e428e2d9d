#include <CLI/CLI.hpp>
#include <iostream>

#include "common/log.h"
#include "common/process.h"
#include "common/protocol.h"
#include "operator/loop/serve.h"
#include "operator/secrets.h"

namespace weightsync {
namespace {

int Main(int argc, char** argv) {
  CLI::App app("The WeightSync operator. It runs in a pod; the Helm chart sets it up.",
               "weightsync-operator");
  app.set_version_flag("--version", kRelease);
  app.option_defaults()->always_capture_default();
  const CLI::Validator filled([](const std::string& text) { return text.empty() ? "it is empty" : ""; }, "");

  OperatorOptions options;
  LogOptions log;
  app.add_option("--namespace", options.name_space, "Where the Lease and the agents' pods are")
      ->required()
      ->check(filled);
  const CLI::Option* identity =
      app.add_option("--identity", options.identity, "This operator's name in the Lease, such as its pod's")
          ->check(filled);
  app.add_option("--lease", options.lease, "The Lease's name")->check(filled);
  app.add_option("--lease-seconds", options.lease_seconds, "How long a silent leader keeps the Lease")
      ->check(CLI::Range(2, 3600));
  const CLI::Option* selector = app.add_option("--agent-selector", options.agent_selector,
                                               "The labels of the agents' pods, as key=value,key=value");
  app.add_option("--agent-port", options.agent_port, "Their --listen port")->check(CLI::Range(1, 65535));
  app.add_option("--socket-dir", options.socket_dir,
                 "The nodes' folder with the agent's socket. With it, client namespaces are given its claim");
  app.add_option("--client-namespaces", options.client_namespaces,
                 "Besides those labelled weightsync.io/client=true")
      ->delimiter(',')
      ->default_str("");
  const CLI::Option* tls =
      app.add_option("--tls-dir", options.tls_dir, "A folder with tls.crt, tls.key and ca.crt")
          ->check(filled);
  app.add_option("--service-account-dir", options.service_account_dir,
                 "A folder with token and ca.crt, for the API server");
  app.add_option("--metrics-listen", options.metrics_listen, "host:port for /metrics, /healthz and /readyz");
  app.add_option("--log-level", log.level)->check(CLI::IsMember({"info", "warning", "error"}));
  app.add_option("--log-format", log.format)->check(CLI::IsMember({"json", "text"}));
  const CLI::App* secrets =
      app.add_subcommand("generate-secrets", "Give the namespace its two TLS Secrets, unless it has them")
          ->fallthrough();
  try {
    app.parse(argc, argv);
    for (const CLI::Option* option : {identity, selector, tls}) {
      if (!secrets->parsed() && option->empty()) throw CLI::RequiredError(option->get_name());
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kExitBadInput;
  }
  StartLogging("weightsync-operator", log);
  if (secrets->parsed()) return ExitCode(GenerateSecrets(options.name_space, options.service_account_dir));
  return ExitCode(RunOperator(options));
}

}  // namespace
}  // namespace weightsync

int main(int argc, char** argv) {
  try {
    return weightsync::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
