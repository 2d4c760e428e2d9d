#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <set>

#include "agent.grpc.pb.h"
#include "agent/server/commands.h"
#include "agent/server/configuration.h"
#include "common/endpoint.h"
#include "common/json.h"
#include "common/rpc.h"
#include "common/text.h"
#include "common/thread.h"

namespace weightsync::server {
namespace {

constexpr std::chrono::seconds kTimeout(10);
constexpr std::chrono::seconds kStatusTimeout(3);
constexpr size_t kMaxFileBytes = 16 << 20;

using Specs = std::map<std::string, std::string>;

absl::StatusOr<Specs> ReadSpecs(const std::string& path) {
  std::ifstream file;
  if (path != "-") file.open(path, std::ios::binary);
  std::istream& in = path == "-" ? std::cin : file;
  std::string text(kMaxFileBytes + 1, '\0');
  in.read(text.data(), std::ssize(text));
  if (in.bad() || (in.fail() && !in.eof()))
    return SpecError("cannot read ", path, ": ", ErrnoText(errno), ".");
  text.resize(in.gcount());
  ASSIGN_OR_RETURN(const nlohmann::json json, ParseJson(text, "the configuration", kMaxFileBytes));
  if (!json.is_object()) return SpecError("the configuration must be an object of specs by sync name.");
  Specs specs;
  for (const auto& [name, spec] : json.items()) {
    RETURN_IF_ERROR(CheckSyncName(name));
    if (const absl::Status status = ParseSpec(specs[name] = spec.dump()).status(); !status.ok())
      return Prefixed("sync " + Quoted(name), status);
  }
  return specs;
}

// One of the agents that the command names.
struct Target {
  absl::Status Observe(Duration timeout = kTimeout) {
    return Call(&pb::Agent::Stub::Observe, pb::ObserveRequest(), timeout);
  }

  absl::Status Configure(pb::Configuration configuration, uint64_t generation) {
    if (configuration.node().empty()) configuration.set_node(address);
    while (true) {
      // The agent's last generation may have come from a machine whose clock is ahead.
      const uint64_t next = std::max<uint64_t>(absl::ToUnixMicros(absl::Now()), seen.generation() + 1);
      configuration.set_generation(generation != 0 ? generation : next);
      absl::Status status = Call(&pb::Agent::Stub::Configure, configuration);
      if (status.ok()) break;
      // Another command may have overtaken this one.
      if (generation != 0 || !absl::IsInvalidArgument(status) || !Observe().ok() || seen.generation() <= next)
        return status;
    }
    for (const auto& [name, sync] : seen.syncs()) {
      if (configuration.syncs().contains(name) && !sync.refusal().empty())
        return SpecError("the agent at ", address, " refuses sync ", Quoted(name), ": ", sync.refusal());
    }
    if (!seen.unsaved().empty()) {
      std::cerr << "warning: the agent at " << address
                << " will lose this change if it restarts: " << seen.unsaved() << "\n";
    }
    return absl::OkStatus();
  }

  template <typename Method, typename Request>
  absl::Status Call(Method method, const Request& request, Duration timeout = kTimeout) {
    grpc::ClientContext context;
    SetDeadline(context, Clock::now() + timeout);
    return FromGrpc((stub.*method)(&context, request, &seen), address);
  }

  std::string address;
  pb::Agent::Stub stub;
  pb::Observation seen;  // Its last answer.
};

// A sync keeps the coordinator that it has, because moving it would fail the calls that are under way.
std::string CoordinatorOf(const std::string& sync, const std::vector<Target>& targets) {
  for (const Target& target : targets) {
    const auto found = target.seen.syncs().find(sync);
    if (found != target.seen.syncs().end() && found->second.coordinator() == target.address)
      return target.address;
  }
  return targets.front().address;
}

std::set<std::string> SyncsOf(const std::vector<Target>& targets) {
  std::set<std::string> names;
  for (const Target& target : targets) {
    for (const auto& [name, sync] : target.seen.syncs()) names.insert(name);
  }
  return names;
}

absl::Status Apply(const ConfigureOptions& options, std::vector<Target>& targets) {
  ASSIGN_OR_RETURN(const Specs specs, ReadSpecs(options.file));
  for (Target& target : targets) RETURN_IF_ERROR(target.Observe());
  std::set<std::string> before = SyncsOf(targets);

  pb::Configuration configuration;
  configuration.set_merge(options.merge);
  for (const auto& [name, spec] : specs) {
    pb::SyncConfiguration& sync = (*configuration.mutable_syncs())[name];
    sync.set_spec(spec);
    sync.set_coordinator(CoordinatorOf(name, targets));
  }
  for (Target& target : targets) RETURN_IF_ERROR(target.Configure(configuration, options.generation));
  for (const auto& [name, spec] : specs)
    std::cout << name << (before.erase(name) ? " configured\n" : " created\n");
  if (options.merge) return absl::OkStatus();
  for (const std::string& name : before) std::cout << name << " deleted\n";
  return absl::OkStatus();
}

// It goes on past an agent that does not answer, so that the others still free their memory.
absl::Status Delete(const ConfigureOptions& options, std::vector<Target>& targets) {
  std::vector<std::string> failures;
  std::vector<Target*> live;
  for (Target& target : targets) {
    const absl::Status status = target.Observe();
    if (!status.ok()) failures.emplace_back(status.message());
    if (status.ok() && !target.seen.syncs().empty()) live.push_back(&target);
  }
  const std::set<std::string> known = SyncsOf(targets);
  pb::Configuration configuration;
  configuration.set_merge(true);
  for (const std::string& name : options.remove) {
    if (known.contains(name)) {
      configuration.add_remove(name);
    } else if (failures.empty()) {
      return SpecError("no agent has a sync ", Quoted(name), ".",
                       Suggestion(name, {known.begin(), known.end()}));
    }
  }
  for (Target* target : live) {
    configuration.set_node(target->seen.node());
    if (const absl::Status status = target->Configure(configuration, options.generation); !status.ok())
      failures.emplace_back(status.message());
  }
  for (const std::string& name : configuration.remove()) std::cout << name << " deleted\n";
  return failures.empty() ? absl::OkStatus() : Unavailable(Listed(failures));
}

absl::StatusOr<std::vector<Target>> TargetsOf(const ConfigureOptions& options) {
  ASSIGN_OR_RETURN(const Credentials credentials, Credentials::Load(options.tls_dir, kOperatorIdentity));
  std::vector<Target> targets;
  for (const std::string& agent : options.agents) {
    RETURN_IF_ERROR(HostPort::Parse(agent).status());
    if (std::ranges::count(options.agents, agent) > 1) return SpecError("--agents repeats ", agent, ".");
    targets.push_back({agent, pb::Agent::Stub(OpenChannel(agent, credentials))});
  }
  if (targets.empty()) return SpecError("--agents names no agent.");
  return targets;
}

}  // namespace

absl::Status Configure(const ConfigureOptions& options) {
  ASSIGN_OR_RETURN(std::vector<Target> targets, TargetsOf(options));
  return options.remove.empty() ? Apply(options, targets) : Delete(options, targets);
}

absl::Status PrintOverview(const ConfigureOptions& options) {
  ASSIGN_OR_RETURN(std::vector<Target> targets, TargetsOf(options));
  std::vector<absl::Status> answers(targets.size());
  RETURN_IF_ERROR(RunSideBySide("asking an agent", targets.size(),
                                [&](size_t i) { answers[i] = targets[i].Observe(kStatusTimeout); }));
  pb::Overview overview;
  for (size_t i = 0; i < answers.size(); ++i) {
    if (!answers[i].ok()) {
      overview.add_failures(std::string(answers[i].message()));
      continue;
    }
    pb::Observation& node = *overview.add_nodes() = targets[i].seen;
    if (node.node().empty()) node.set_node(targets[i].address);
  }
  overview.set_unix_micros(absl::ToUnixMicros(absl::Now()));
  overview.SerializeToOstream(&std::cout);
  return absl::OkStatus();
}

}  // namespace weightsync::server
