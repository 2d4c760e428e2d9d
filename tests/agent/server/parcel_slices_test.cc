#include "agent/transport/parcel_slices.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace weightsync {
namespace {

TEST(ParcelSlicesTest, ParseAsTheParcelAndShareItsLargeFrames) {
  pb::Parcel parcel;
  parcel.set_version(7);
  parcel.set_detour("why");
  parcel.add_deliveries();
  for (const size_t size : {0, 127, 128, 1 << 20}) {
    pb::Delivery& delivery = *parcel.add_deliveries();
    delivery.set_target(size);
    delivery.add_frames("small");
    delivery.add_frames(std::string(size, 'x'));
  }
  const std::string expected = parcel.SerializeAsString();
  const void* large = parcel.deliveries(4).frames(1).data();

  std::vector<grpc::Slice> slices;
  ASSERT_TRUE(Slices(std::move(parcel)).Dump(&slices).ok());
  std::string bytes;
  for (const grpc::Slice& slice : slices) bytes.append(slice.begin(), slice.end());
  pb::Parcel parsed;
  ASSERT_TRUE(parsed.ParseFromString(bytes));
  EXPECT_TRUE(parsed.SerializeAsString() == expected);
  EXPECT_TRUE(std::ranges::any_of(slices, [&](const grpc::Slice& slice) { return slice.begin() == large; }));
}

}  // namespace
}  // namespace weightsync
