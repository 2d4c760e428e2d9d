#pragma once

#include "agent/transport/transport.h"
#include "common/credentials.h"

namespace weightsync::transport {

// Transport::Attend, by gRPC.
absl::Status AttendByGrpc(const Credentials& credentials, const std::string& address,
                          Queue<pb::Event>& events, const std::function<void(pb::Directive&&)>& handler,
                          Interrupt& interrupt);

}  // namespace weightsync::transport
