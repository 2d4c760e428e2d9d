#pragma once

#include <array>
#include <cstdint>
#include <deque>

#include "agent/tensor/box.h"
#include "tests/simulation/random.h"
#include "window.pb.h"

namespace weightsync::simulation {

inline constexpr int kTensors = 2;
inline constexpr int kRows = 12;
inline constexpr int kColumns = 24;

// A rank's memory. It has room for whole tensors, and means something only inside the rank's shards.
struct Weights {
  uint16_t& At(int64_t tensor, int64_t row, int64_t column) {
    return tensors.at(tensor).at(row * kColumns + column);
  }
  void Scramble(Random& random);

  std::array<std::array<uint16_t, kRows * kColumns>, kTensors> tensors = {};
};

// Which box of every tensor a rank holds. Shard numbers are tensor numbers.
struct Sharding {
  enum class Cut { kRows, kColumns, kNone };

  Box box() const;
  pb::Layout ToMessage() const;
  // Element by element, so that no fingerprint or kernel of the product judges itself.
  bool Equal(const Weights& first, const Weights& second) const;

  Cut cut;
  int world_size;
  int rank = 0;
};

// What training makes of the model. A trainer that resumes from an earlier step goes the same way again.
class Training {
 public:
  explicit Training(uint64_t seed) : random_(seed) {}

  const Weights& At(int64_t step);

 private:
  Random random_;
  std::deque<Weights> steps_;
};

}  // namespace weightsync::simulation
