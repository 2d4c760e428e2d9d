#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "agent.grpc.pb.h"
#include "agent/server/commands.h"
#include "agent/server/endpoint.h"
#include "agent/server/syncs.h"
#include "common/json.h"
#include "common/rpc.h"

namespace weightsync {
namespace {

constexpr std::chrono::seconds kTimeout(10);
constexpr size_t kMaxFileBytes = 16 << 20;

absl::StatusOr<nlohmann::json> ReadSpecs(const std::string& path) {
  std::ifstream file;
  if (path != "-") file.open(path, std::ios::binary);
  std::istream& in = path == "-" ? std::cin : file;
  std::string text(kMaxFileBytes + 1, '\0');
  in.read(text.data(), std::ssize(text));
  if (in.bad() || (in.fail() && !in.eof()))
    return SpecError("cannot read ", path, ": ", ErrnoText(errno), ".");
  text.resize(in.gcount());
  absl::StatusOr<nlohmann::json> json = ParseJson(text, "the configuration", kMaxFileBytes);
  if (json.ok() && !json->is_object())
    return SpecError("the configuration must be an object of specs by sync name.");
  return json;
}

}  // namespace

absl::Status Configure(const ConfigureOptions& options) {
  for (const std::string& agent : options.agents) RETURN_IF_ERROR(HostPort::Parse(agent).status());
  const absl::StatusOr<nlohmann::json> specs = ReadSpecs(options.file);
  if (!specs.ok()) return specs.status();

  pb::Configuration configuration;
  configuration.set_generation(options.generation != 0 ? options.generation
                                                       : absl::ToUnixMicros(absl::Now()));
  configuration.set_node(options.agents.front());
  for (const auto& [name, spec] : specs->items()) {
    pb::SyncConfiguration& sync = (*configuration.mutable_syncs())[name];
    sync.set_spec(spec.dump());
    sync.set_coordinator(options.agents.front());
  }
  RETURN_IF_ERROR(ParseSyncs(configuration).status());

  for (const std::string& agent : options.agents) {
    configuration.set_node(agent);
    grpc::ClientContext context;
    SetDeadline(context, Clock::now() + kTimeout);
    pb::Configured reply;
    RETURN_IF_ERROR(
        FromGrpc(pb::Agent::Stub(OpenChannel(agent)).Configure(&context, configuration, &reply), agent));
  }
  return absl::OkStatus();
}

}  // namespace weightsync
