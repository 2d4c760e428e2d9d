#pragma once

#include <memory>

#include "agent/window/channel.h"

namespace weightsync {

class Syncs;

// Serves one client's connection, from its hello until it ends. Whatever the client sends or fails to
// send ends at most this connection.
void RunSession(const std::shared_ptr<Channel>& channel, const Syncs& syncs);

}  // namespace weightsync
