#pragma once

// The part of `doctor` that is about the network.

#include <nlohmann/json.hpp>

#include "agent/transport/agent_transport.h"

namespace weightsync::server {

using Findings = nlohmann::ordered_json;

void PrintRow(const std::string& name, const std::string& value);

// This machine's interfaces, libfabric's providers, and the limits that bound a transfer.
Findings ExamineNetwork(const transport::AgentTransport::Options& options);
void PrintNetwork(const Findings& network);

// By the spec's name for each: its rate from the agent at `peer`, or why it has none.
absl::StatusOr<Findings> MeasureTransports(const transport::AgentTransport::Options& options,
                                           const std::string& peer);
void PrintTransports(const std::string& peer, const Findings& transports);

}  // namespace weightsync::server
