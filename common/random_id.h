#pragma once

#include <cstdint>
#include <random>

namespace weightsync {

// Never zero.
inline uint64_t RandomId() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(1)(device);
}

}  // namespace weightsync
