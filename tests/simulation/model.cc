#include "tests/simulation/model.h"

#include "tests/agent/layouts.h"

namespace weightsync::simulation {

// Without the exponent's highest bit, a number is far from infinite.
constexpr uint16_t kFiniteBits = 0xbfff;

void Weights::Scramble(Random& random) {
  for (auto& tensor : tensors) {
    for (uint16_t& element : tensor) element = static_cast<uint16_t>(random.Next());
  }
}

Box Sharding::box() const {
  Box box = Box::Whole({kRows, kColumns});
  if (cut == Cut::kNone) return box;
  const int axis = cut == Cut::kRows ? 0 : 1;
  box.extent[axis] /= world_size;
  box.offset[axis] = box.extent[axis] * rank;
  return box;
}

pb::Layout Sharding::ToMessage() const {
  std::vector<TestShard> shards;
  shards.reserve(kTensors);
  for (int tensor = 0; tensor < kTensors; ++tensor)
    shards.push_back({"w" + std::to_string(tensor), {kRows, kColumns}, box()});
  return LayoutMessage(shards);
}

bool Sharding::Equal(const Weights& first, const Weights& second) const {
  const Box own = box();
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    for (int64_t row = own.offset[0]; row < own.offset[0] + own.extent[0]; ++row) {
      const int64_t start = row * kColumns + own.offset[1];
      const uint16_t* const from = &first.tensors[tensor][start];
      if (!std::equal(from, from + own.extent[1], &second.tensors[tensor][start])) return false;
    }
  }
  return true;
}

const Weights& Training::At(int64_t step) {
  while (std::ssize(steps_) <= step) {
    const bool first = steps_.empty();
    for (auto& tensor : steps_.emplace_back(first ? Weights() : steps_.back()).tensors) {
      // Mostly a few elements move, which makes deltas and leaves some pieces alone. A dense change has no
      // delta that undoes it.
      if (first || random_.OneIn(8)) {
        for (uint16_t& element : tensor) element = static_cast<uint16_t>(random_.Next() & kFiniteBits);
      }
      for (int changes = random_.Below(7); changes > 0; --changes) ++random_.Pick(tensor);
    }
  }
  return steps_[step];
}

}  // namespace weightsync::simulation
