#pragma once

#include <memory>

#include "agent/transport/transport.h"
#include "common/credentials.h"

namespace weightsync::transport {

std::unique_ptr<Transport> CreateGrpcTransport(const Credentials& credentials);

}  // namespace weightsync::transport
