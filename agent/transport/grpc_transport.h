#pragma once

#include <memory>

#include "agent/transport/transport.h"

namespace weightsync {

std::unique_ptr<Transport> CreateGrpcTransport();

}  // namespace weightsync
