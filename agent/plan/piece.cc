#include "agent/plan/piece.h"

#include <xxhash.h>

#include "agent/tensor/wire.h"

namespace weightsync {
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

Piece::Piece(uint64_t block, Box box, uint64_t salt)
    : block(block), box(std::move(box)), salt(salt), id(HashBox(this->box, block + salt)) {}

Piece::Piece(const pb::Piece& message) : Piece(message.block(), FromProto(message.box()), message.salt()) {}

pb::Piece Piece::ToMessage() const {
  pb::Piece message;
  Write(message);
  return message;
}

void Piece::Write(pb::Piece& message) const {
  message.set_block(block);
  ToProto(box, *message.mutable_box());
  message.set_salt(salt);
}

}  // namespace weightsync
