#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

#include "agent/tensor/view.h"

namespace weightsync::kernels {

using Random = std::mt19937_64;

inline constexpr int kWidths[] = {1, 2, 4, 8};

// Random elements in memory that ends with the last of them, so that a sanitizer sees any read past it.
class TestTensor {
 public:
  // Dense and aligned.
  TestTensor(int width, const Dims& extent, Random& random);
  // With random padding on each axis, at a random alignment.
  static TestTensor Scattered(int width, const Dims& extent, Random& random);

  View view() { return {memory_.data() + misalignment_, width_, extent_, strides_}; }
  ConstView const_view() const { return {memory_.data() + misalignment_, width_, extent_, strides_}; }
  // Padding included.
  const std::vector<std::byte>& memory() const { return memory_; }

 private:
  TestTensor(int width, const Dims& extent, const Dims& padded, int misalignment, Random& random);

  int width_;
  Dims extent_;
  Dims strides_;
  int misalignment_;
  std::vector<std::byte> memory_;
};

// Sets `now` to `base`, with each element changed with probability `density`: by a small step either way,
// in one bit, or to anything.
void Perturb(const View& now, const ConstView& base, double density, Random& random);

}  // namespace weightsync::kernels
