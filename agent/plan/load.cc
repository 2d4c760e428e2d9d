#include "agent/plan/load.h"

#include <google/protobuf/io/coded_stream.h>

namespace weightsync {
namespace {

// Tags, lengths and fields, apart from the numbers of the box and the name of the dtype.
constexpr int64_t kPieceOverhead = 26;
constexpr int64_t kBlockOverhead = 41;

// No offset or extent is larger than the shape.
int64_t BoxBytes(const Dims& shape) {
  size_t bytes = 0;
  for (int64_t length : shape) bytes += 2 * google::protobuf::io::CodedOutputStream::VarintSize64(length);
  return static_cast<int64_t>(bytes);
}

}  // namespace

Load Load::OfOwnBlocks(const TrainerPlan& trainer) {
  Load load(trainer.ranks);
  for (const CanonicalTensor& tensor : trainer.tensors) load.AddBlocks(tensor, tensor.dtype);
  return load;
}

void Load::AddBlocks(const CanonicalTensor& tensor, const Dtype& as) {
  const int64_t each = kBlockOverhead + BoxBytes(tensor.shape) + std::ssize(as.name);
  tensor.ForEachHolding(Box::Whole(tensor.shape), as, [&](const Holding& holding) {
    for (int64_t turn = 0; turn < holding.blocks.size(); ++turn) bytes_[holding.HolderOf(turn).rank] += each;
  });
}

int64_t Load::AddPieces(const CanonicalTensor& tensor, const Shard& shard) {
  const int64_t each = kPieceOverhead + BoxBytes(tensor.shape);
  int64_t pieces = 0;
  tensor.ForEachHolding(shard.box, shard.dtype, [&](const Holding& holding) {
    holding.blocks.ForEachPart(shard.box, [&](int64_t turn) {
      bytes_[holding.HolderOf(turn).rank] += each;
      ++pieces;
    });
  });
  return pieces;
}

}  // namespace weightsync
