#pragma once

#include <array>
#include <cstddef>
#include <memory>

namespace weightsync::simulation {

// The memory of a window. A slot holds one whole tensor with its list, so that most passes take several.
struct Slots {
  static constexpr int kCount = 2;
  static constexpr int kBytes = 768;

  // What mapping a window's descriptor comes to.
  static std::shared_ptr<Slots> Map(int descriptor);

  alignas(64) std::array<std::array<std::byte, kBytes>, kCount> slots = {};
};

}  // namespace weightsync::simulation
