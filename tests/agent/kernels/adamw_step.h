#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "tests/agent/kernels/test_tensor.h"

namespace weightsync::kernels {

// bf16 weights before and after a small step on their fp32 masters. As under AdamW at a learning rate of
// 1e-6, about 1.5% change: most by one unit in the last place, and those near zero by more.
struct AdamWStep {
  AdamWStep(int64_t elements, Random& random) : before(elements), after(elements) {
    const auto to_bf16 = [](float value) { return (std::bit_cast<uint32_t>(value) + 0x8000) >> 16; };
    std::normal_distribution<float> normal;
    for (int64_t i = 0; i < elements; ++i) {
      const float weight = 0.02F * normal(random);
      before[i] = to_bf16(weight);
      after[i] = to_bf16(weight + 3.85e-7F * normal(random));
    }
  }

  std::vector<uint16_t> before;
  std::vector<uint16_t> after;
};

inline View ViewOf(std::vector<uint16_t>& weights, const Dims& extent) {
  return View::Dense(reinterpret_cast<std::byte*>(weights.data()), 2, extent);
}

}  // namespace weightsync::kernels
