#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "agent/plan/piece.h"

namespace weightsync::plan {

// Packs pieces for a message, in about 16 bytes each. A piece is a byte for its axes, its width and which
// keys follow; its block's key and its salt, unless they are those of the piece before; and its offset and
// extent, as varints.
class PiecePacker {
 public:
  void Add(const Piece& piece);
  std::string Take() { return std::move(bytes_); }

 private:
  std::string bytes_;
  uint64_t block_ = 0;
  uint64_t salt_ = 0;
};

// The most that one piece of such a tensor takes, but for its salt.
int64_t MostPackedBytes(const Dims& shape);

// What the ledger counts for each piece of a list on a rollout node, with its manifests and changes; and for
// what each rank knows of the piece.
inline constexpr int64_t kTableBytesPerListedPiece = 128;
inline constexpr int64_t kTableBytesPerRankPiece = 48;

// Pieces that come from one trainer node, in about 48 bytes each. It never changes.
class PieceList {
 public:
  // Any bytes are safe to pass. Each piece then has some elements, and is no larger than a block.
  static absl::StatusOr<PieceList> Unpack(const std::string& bytes, std::string source = "");
  std::string Pack() const;

  // The address of the trainer's node.
  const std::string& source() const { return source_; }
  // The same on every node that has this list.
  uint64_t key() const { return key_; }
  static uint64_t KeyOf(const std::string& bytes, const std::string& source) {
    return HashText(bytes, HashText(source));
  }
  uint32_t size() const { return rows_.size(); }
  // Of all its pieces, whole.
  int64_t bytes() const { return bytes_; }
  Piece operator[](uint32_t index) const;
  uint64_t id(uint32_t index) const { return rows_[index].id; }
  uint64_t block(uint32_t index) const { return rows_[index].block; }
  int width(uint32_t index) const { return rows_[index].width; }
  int64_t elements(uint32_t index) const;

 private:
  struct Row {
    uint64_t id;
    uint64_t block;
    uint64_t salt;
    uint32_t box;  // Where its offset, and then its extent, begin in `numbers_`.
    uint8_t axes;
    uint8_t width;
  };

  std::string source_;
  uint64_t key_ = 0;
  int64_t bytes_ = 0;
  std::vector<Row> rows_;
  std::vector<uint32_t> numbers_;
};

}  // namespace weightsync::plan

namespace weightsync {
using plan::PieceList;
}  // namespace weightsync
