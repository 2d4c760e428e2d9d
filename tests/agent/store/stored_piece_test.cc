#include "agent/store/stored_piece.h"

#include "tests/agent/model.h"

namespace weightsync::store {
namespace {

TEST(StoredPiece, HasAFingerprintOnlyWhileItsBytesDo) {
  const TestModel model(1);
  const Piece piece = model.list()[0];
  TestModel::Values values = model.At(0, 0);
  StoredPiece stored({Bytes(), TestModel::ViewOf(values).data}, piece.bytes());
  const auto advance = [&](const std::vector<Frame>& route) {
    stored.Advance(piece, route, kernels::CpuKernels());
    return stored.fingerprint();
  };
  EXPECT_FALSE(advance({model.Delta(0, 1, 2)}));
  EXPECT_TRUE(advance({model.Whole(0, 1), model.Delta(0, 1, 2)}) == model.Fingerprint(0, 2));
  EXPECT_TRUE(advance({model.Delta(0, 1, 2)}) == model.Fingerprint(0, 2));
  EXPECT_TRUE(values == model.At(0, 2));
  EXPECT_TRUE(stored.Read(piece, model.Fingerprint(0, 2)));
  EXPECT_FALSE(stored.Read(piece, model.Fingerprint(0, 1)));
  values.back() ^= 1;
  EXPECT_FALSE(advance({model.Delta(0, 2, 3)}));
}

}  // namespace
}  // namespace weightsync::store
