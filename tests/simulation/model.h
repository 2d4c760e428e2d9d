#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <string>

#include "agent/tensor/box.h"
#include "tests/simulation/random.h"
#include "window.pb.h"

namespace weightsync::simulation {

// The model is two matrices of bfloat16. Under lora.mode Adapter, the first is frozen and the second trained.
inline constexpr int kTensors = 2;
inline constexpr int kFrozenTensor = 0;
inline constexpr int kAdapterTensor = 1;
inline constexpr std::array<const char*, kTensors> kTensorNames = {"w0", "w1.lora_A"};
inline constexpr int kRows = 12;
inline constexpr int kColumns = 24;

using Tensor = std::array<uint16_t, kRows * kColumns>;
// A rank's memory. It has room for whole tensors, and only the rank's own box of each is meaningful.
using Weights = std::array<Tensor, kTensors>;

void Scramble(Tensor& tensor, Random& random);

// Which box of every tensor a rank holds.
struct Sharding {
  enum class Cut { kRows, kColumns, kNone };

  Box box() const;
  // Appends the rank's shard of `tensor`. `traits` are those that its name does not show.
  void AddShard(int tensor, uint32_t traits, pb::Layout& layout) const;
  // These compare the box element by element, so that no fingerprint or kernel of the product judges itself.
  bool Equal(const Tensor& first, const Tensor& second) const;
  bool Equal(const Weights& first, const Weights& second) const;

  Cut cut;
  int world_size;
  int rank = 0;
};

// The model at each step. A trainer that resumes from an earlier step computes the same weights again.
class Training {
 public:
  // With `lora`, the frozen tensor changes at few steps, as when an adapter is merged and unmerged.
  Training(uint64_t seed, bool lora) : random_(seed), lora_(lora) {}

  const Weights& At(int64_t step);
  // The agents carry it with each version, and do not read it.
  static std::string AdapterConfigAt(int64_t step) { return "alpha " + std::to_string(step / 2); }

 private:
  Random random_;
  const bool lora_;
  std::deque<Weights> steps_;
};

}  // namespace weightsync::simulation
