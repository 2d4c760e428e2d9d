#include "tests/agent/kernels/test_tensor.h"

#include "tests/agent/kernels/reference.h"

namespace weightsync::kernels {

TestTensor::TestTensor(int width, const Dims& extent, Random& random)
    : TestTensor(width, extent, extent, 0, random) {}

TestTensor::TestTensor(int width, const Dims& extent, const Dims& padded, int misalignment, Random& random)
    : width_(width),
      extent_(extent),
      strides_(View::Dense(nullptr, width, padded).strides),
      misalignment_(misalignment) {
  int64_t last = 0;
  for (size_t axis = 0; axis < extent.size(); ++axis) last += (extent[axis] - 1) * strides_[axis];
  memory_.resize(misalignment + (last + 1) * width);
  for (std::byte& byte : memory_) byte = static_cast<std::byte>(random());
}

TestTensor TestTensor::Scattered(int width, const Dims& extent, Random& random) {
  Dims padded = extent;
  for (int64_t& size : padded) size += random() % 2 == 0 ? 0 : 1 + random() % 3;
  const int misalignment = random() % 8;
  return {width, extent, padded, misalignment, random};
}

void Perturb(const View& now, const ConstView& base, double density, Random& random) {
  std::bernoulli_distribution changes(density);
  for (int64_t i = 0; i < now.elements(); ++i) {
    uint64_t bits = reference::Get(base, i);
    if (changes(random)) {
      switch (random() % 8) {
        case 0:
          bits ^= random() | 1;
          break;
        case 1:
          bits ^= uint64_t{1} << (random() % (8 * now.width));
          break;
        default:
          bits += 2 * (random() % 4) - 3;
      }
    }
    reference::Set(now, i, bits);
  }
}

}  // namespace weightsync::kernels
