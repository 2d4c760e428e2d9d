#include "common/batch_slices.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace weightsync {
namespace {

TEST(BatchSlices, ParseAsTheBatchAndShareItsLargeFrames) {
  pb::PieceBatch batch;
  batch.set_version(7);
  batch.set_refusal("why");
  batch.add_deliveries();
  for (const size_t size : {0, 127, 128, 1 << 20}) {
    pb::Delivery& delivery = *batch.add_deliveries();
    delivery.set_target(size);
    delivery.add_frames("small");
    delivery.add_frames(std::string(size, 'x'));
  }
  const std::string expected = batch.SerializeAsString();
  const void* large = batch.deliveries(4).frames(1).data();

  std::vector<grpc::Slice> slices;
  ASSERT_TRUE(Slices(std::move(batch)).Dump(&slices).ok());
  std::string bytes;
  for (const grpc::Slice& slice : slices) bytes.append(slice.begin(), slice.end());
  pb::PieceBatch parsed;
  ASSERT_TRUE(parsed.ParseFromString(bytes));
  EXPECT_TRUE(parsed.SerializeAsString() == expected);
  EXPECT_TRUE(std::ranges::any_of(slices, [&](const grpc::Slice& slice) { return slice.begin() == large; }));
}

}  // namespace
}  // namespace weightsync
