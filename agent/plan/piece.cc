#include "agent/plan/piece.h"

#include <xxhash.h>

namespace weightsync::plan {
namespace {

uint64_t HashDims(const Dims& dims, uint64_t seed) {
  return XXH3_64bits_withSeed(dims.data(), dims.size() * sizeof(int64_t), seed);
}

uint64_t HashBox(const Box& box, uint64_t seed) { return HashDims(box.extent, HashDims(box.offset, seed)); }

}  // namespace

uint64_t HashText(const std::string& text, uint64_t seed) {
  return XXH3_64bits_withSeed(text.data(), text.size(), seed);
}

uint64_t BlockKey(uint64_t salt, const Dims& shape, const Dtype& dtype, const Box& box) {
  return HashBox(box, HashDims(shape, HashText(dtype.name, salt)));
}

uint64_t Fold(uint64_t hash, uint64_t value) { return XXH3_64bits_withSeed(&value, sizeof(value), hash); }

uint64_t PieceId(uint64_t block, const Box& box, uint64_t salt) { return HashBox(box, block + salt); }

}  // namespace weightsync::plan
