#pragma once

#include <cstdint>

namespace weightsync {

// Of the window protocol, its lists, and the messages between agents.
inline constexpr uint32_t kProtocol = 8;

}  // namespace weightsync
