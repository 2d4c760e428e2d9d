#pragma once

#include <cstdint>
#include <string>

#include "agent/plan/layout.h"
#include "agent/tensor/box.h"
#include "peer.pb.h"

namespace weightsync::plan {

// A block is a run of a trainer's shard, in the dtype that an engine wants: what a rank fills, and
// what the store holds. It is small enough to stay in cache between the passes over it.
inline constexpr int64_t kBlockBytes = 1 << 20;

// Blocks and pieces are named by what they are, so every agent gives them the same names under any plan.

// The same in every process and release.
uint64_t HashText(const std::string& text, uint64_t seed = 0);

// Folds `value` into a hash that identifies a list.
uint64_t Fold(uint64_t hash, uint64_t value);
inline uint64_t SaltOf(const std::string& tensor) { return HashText(tensor); }

uint64_t BlockKey(uint64_t salt, const Dims& shape, const Dtype& dtype, const Box& box);

// The part of a block that an engine's shard holds: what is fingerprinted, encoded and sent.
struct Piece {
  int64_t bytes() const { return box.elements() * width; }

  uint64_t block;
  Box box;
  uint64_t salt;
  int width;  // Of an element.
  uint64_t id = 0;
};

uint64_t PieceId(uint64_t block, const Box& box, uint64_t salt);

}  // namespace weightsync::plan

namespace weightsync {
using plan::Piece, plan::kBlockBytes;
}  // namespace weightsync
