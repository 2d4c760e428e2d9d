#include "agent/plan/piece_list.h"

#include <gtest/gtest.h>

#include <random>

#include "common/protocol.h"

namespace weightsync::plan {
namespace {

std::string Packed(const std::vector<Piece>& pieces) {
  PiecePacker packer;
  for (const Piece& piece : pieces) packer.Add(piece);
  return packer.Take();
}

TEST(PieceList, GivesBackWhatWasPackedAndPacksItAlike) {
  std::mt19937_64 random(1);
  std::vector<Piece> pieces(500);
  int64_t bytes = 0;
  for (Piece& piece : pieces) {
    // Keys repeat, and are zero at times, as the packer leaves those out.
    piece.block = random() % 3 << 60;
    piece.salt = random() % 3;
    piece.width = 1 << random() % 4;
    for (uint64_t axes = 1 + random() % kMaxAxes; axes > 0; --axes) {
      piece.box.extent.push_back(1 + random() % 4);
      piece.box.offset.push_back((kMaxAxisLength - piece.box.extent.back()) >> random() % 32);
    }
    bytes += piece.bytes();
  }
  const PieceList list = PieceList::Unpack(Packed(pieces), "node").value();
  ASSERT_EQ(list.size(), pieces.size());
  for (uint32_t i = 0; i < list.size(); ++i) {
    const Piece& piece = pieces[i];
    ASSERT_TRUE(list[i].block == piece.block && list[i].box == piece.box && list[i].salt == piece.salt) << i;
    ASSERT_TRUE(list.width(i) == piece.width && list.elements(i) == piece.box.elements()) << i;
    ASSERT_EQ(list.id(i), PieceId(piece.block, piece.box, piece.salt));
  }
  EXPECT_EQ(list.bytes(), bytes);
  EXPECT_EQ(PieceList::KeyOf(list.Pack(), "node"), list.key());
  EXPECT_NE(PieceList::KeyOf(list.Pack(), "another node"), list.key());
}

TEST(PieceList, RefusesAPieceThatIsCutShortEmptyTooLargeOrOutOfRange) {
  const std::string sound = Packed({{7, {{300}, {kBlockBytes / 2}}, 9, 2}});
  EXPECT_TRUE(PieceList::Unpack(sound).ok());
  for (size_t size = 1; size < sound.size(); ++size)
    EXPECT_FALSE(PieceList::Unpack(sound.substr(0, size)).ok());
  for (const Box& box : {Box{{0}, {0}}, Box{{0}, {kBlockBytes / 2 + 1}}, Box{{kMaxAxisLength}, {1}},
                         Box::Whole(Dims(kMaxAxes, kMaxAxisLength))}) {
    EXPECT_FALSE(PieceList::Unpack(Packed({{7, box, 9, 2}})).ok()) << ToString(box);
  }
}

}  // namespace
}  // namespace weightsync::plan
