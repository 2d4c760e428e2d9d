#pragma once

#include <string>
#include <vector>

namespace weightsync::fuzz {

// Conversations that the agent accepts, framed as on the socket.
std::vector<std::string> WindowSeeds();

}  // namespace weightsync::fuzz
