#include "tests/simulation/model.h"

#include <algorithm>

namespace weightsync::simulation {

// Without the exponent's highest bit, a number is far from infinite.
constexpr uint16_t kFiniteBits = 0xbfff;

void Scramble(Tensor& tensor, Random& random) {
  for (uint16_t& element : tensor) element = static_cast<uint16_t>(random.Next());
}

Box Sharding::box() const {
  Box box = Box::Whole({kRows, kColumns});
  if (cut == Cut::kNone) return box;
  const int axis = cut == Cut::kRows ? 0 : 1;
  box.extent[axis] /= world_size;
  box.offset[axis] = box.extent[axis] * rank;
  return box;
}

void Sharding::AddShard(int tensor, uint32_t traits, pb::Layout& layout) const {
  const Box own = box();
  pb::Shard& shard = *layout.add_shards();
  shard.set_name(kTensorNames.at(tensor));
  shard.set_dtype("bfloat16");
  shard.set_width(sizeof(uint16_t));
  shard.add_shape(kRows);
  shard.add_shape(kColumns);
  shard.mutable_offset()->Assign(own.offset.begin(), own.offset.end());
  shard.mutable_extent()->Assign(own.extent.begin(), own.extent.end());
  shard.set_view(layout.shards_size() - 1);
  shard.set_traits(traits | (tensor == kAdapterTensor ? pb::Shard::ADAPTER : pb::Shard::NO_TRAIT));
}

bool Sharding::Equal(const Tensor& first, const Tensor& second) const {
  const Box own = box();
  for (int64_t row = own.offset[0]; row < own.offset[0] + own.extent[0]; ++row) {
    const int64_t start = row * kColumns + own.offset[1];
    if (!std::equal(&first[start], &first[start] + own.extent[1], &second[start])) return false;
  }
  return true;
}

bool Sharding::Equal(const Weights& first, const Weights& second) const {
  return std::ranges::equal(first, second, [this](const Tensor& a, const Tensor& b) { return Equal(a, b); });
}

const Weights& Training::At(int64_t step) {
  while (std::ssize(steps_) <= step) {
    const bool first = steps_.empty();
    Weights& weights = steps_.emplace_back(first ? Weights() : steps_.back());
    for (Tensor& tensor : weights) {
      if (lora_ && !first && &tensor == &weights[kFrozenTensor] && !random_.OneIn(5)) continue;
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
