#include "agent/delta/frame.h"

#include <gtest/gtest.h>

#include "tests/agent/kernels/adamw_step.h"
#include "tests/agent/kernels/reference.h"
#include "tests/agent/kernels/test_tensor.h"

namespace weightsync::kernels {
namespace {

constexpr delta::FrameLabel kLabel{0x1111111111111101, 0x2222222222222202, 0x3333333333333303};

void ExpectHeader(const delta::FrameHeader& header, delta::Encoding encoding, int width, int64_t elements,
                  int64_t count) {
  EXPECT_EQ(header.label.piece, kLabel.piece);
  EXPECT_EQ(header.label.from, kLabel.from);
  EXPECT_EQ(header.label.result, kLabel.result);
  EXPECT_EQ(header.encoding, encoding);
  EXPECT_EQ(header.width, width);
  EXPECT_EQ(header.elements, elements);
  EXPECT_EQ(header.count, count);
}

class FrameTest : public testing::TestWithParam<int> {
 protected:
  void ExpectRoundTrip(int64_t elements, const Changes& changes) {
    for (const delta::Encoding encoding : {delta::Encoding::kSparse, delta::Encoding::kValues}) {
      const std::string frame = delta::EncodeSparse(kLabel, elements, changes, encoding).value_or("");
      const absl::StatusOr<delta::FrameHeader> header = delta::CheckFrame(frame);
      ASSERT_TRUE(header.ok()) << header.status();
      ExpectHeader(*header, encoding, width_, elements, changes.count);
      ASSERT_EQ(delta::DecodeSparse(*header, frame, decoded_), absl::OkStatus());
      EXPECT_TRUE(reference::SameChanges(decoded_, changes));
    }
  }

  void Add(uint32_t position, uint64_t difference, Changes& changes) const {
    ++changes.count;
    changes.positions.push_back(position);
    for (int i = 0; i < width_; ++i)
      changes.differences.push_back(static_cast<std::byte>(difference >> (8 * i)));
  }

  const int width_ = GetParam();
  Random random_{3};
  Changes decoded_;  // Reused, as a worker thread does.
};

TEST_P(FrameTest, WholeFramesHoldTheElementsInRowMajorOrder) {
  for (const Dims& extent : std::vector<Dims>{{1}, {1000}, {30, 17}, {3, 4, 5, 6}}) {
    const TestTensor piece = TestTensor::Scattered(width_, extent, random_);
    const int64_t elements = Product(extent);
    const std::string frame = delta::EncodeWhole(kLabel, piece.const_view());
    ASSERT_EQ(frame.size(), delta::WholeFrameBytes(elements * width_));
    const absl::StatusOr<delta::FrameHeader> header = delta::CheckFrame(frame);
    ASSERT_TRUE(header.ok()) << header.status();
    ExpectHeader(*header, delta::Encoding::kWhole, width_, elements, elements);
    const std::string_view payload = delta::WholePayload(frame);
    ASSERT_EQ(payload.size(), elements * width_);
    const auto view = ConstView::Dense(reinterpret_cast<const std::byte*>(payload.data()), width_, extent);
    EXPECT_EQ(reference::Elements(view), reference::Elements(piece.const_view()));
  }
}

TEST_P(FrameTest, SparseFramesRoundTripAtEveryDensity) {
  // The larger piece's planes span more than one zstd block.
  for (const int64_t elements : {3000, 140'000}) {
    const TestTensor base(width_, {elements}, random_);
    TestTensor now = base;
    for (const double density : {1.0, 0.0, 0.0001, 0.001, 0.015, 0.1, 0.5, 0.9}) {
      SCOPED_TRACE(testing::Message() << elements << " elements at density " << density);
      Perturb(now.view(), base.const_view(), density, random_);
      ExpectRoundTrip(elements, reference::Diff(now.const_view(), base.const_view()));
    }
  }
}

TEST_P(FrameTest, GapsAndDifferencesOfEverySizeRoundTrip) {
  Changes changes{.width = width_};
  uint32_t position = 0;
  for (int gap = 0; gap < 800; ++gap) {
    position += gap;
    Add(position++, 2 * gap - 801, changes);
  }
  const uint64_t sign = uint64_t{1} << (8 * width_ - 1);
  Add(position++, sign, changes);
  Add(position++, sign - 1, changes);
  for (uint64_t power = 2; power < sign; power *= 2) {
    for (const uint64_t difference : {power, power + 1, -power}) Add(position++, difference, changes);
  }
  ExpectRoundTrip(position, changes);
}

TEST_P(FrameTest, TheLastElementOfTheLargestPieceRoundTrips) {
  const int64_t elements = delta::kMaxPieceBytes / width_;
  Changes changes{.width = width_};
  Add(elements - 1, 1, changes);
  ExpectRoundTrip(elements, changes);
}

TEST_P(FrameTest, NoSparseFrameWhereTheWholeIsNoLarger) {
  for (const int64_t elements : {1, 5000}) {
    Changes noise{.width = width_};
    for (int64_t i = 0; i < elements; ++i) Add(i, random_() | 1, noise);
    EXPECT_FALSE(delta::EncodeSparse(kLabel, elements, noise).has_value());
  }
}

INSTANTIATE_TEST_SUITE_P(Width, FrameTest, testing::ValuesIn(kWidths), testing::PrintToStringParamName());

TEST(FrameSizeTest, ChangesInAFewRowsTakeAboutTwoBitsEach) {
  Changes changes{.width = 1};
  for (const uint32_t row : {3, 90, 200}) {
    for (uint32_t column = 0; column < 2048; ++column) changes.positions.push_back(row * 2048 + column);
  }
  changes.count = std::ssize(changes.positions);
  changes.differences.assign(changes.count, std::byte{1});
  EXPECT_LT(delta::EncodeSparse(kLabel, 1 << 19, changes).value().size(), 0.27 * changes.count);
}

TEST(FrameSizeTest, AnAdamWStepTakesLittleMoreThanAByteForEachChange) {
  constexpr int64_t kElements = 1 << 19;
  Random random(4);
  AdamWStep step(kElements, random);
  const Changes changes =
      reference::Diff(ViewOf(step.after, {kElements}).AsConst(), ViewOf(step.before, {kElements}).AsConst());
  const std::string frame = delta::EncodeSparse(kLabel, kElements, changes).value_or("");
  ASSERT_FALSE(frame.empty());
  EXPECT_LT(frame.size(), 1.25 * changes.count);
}

}  // namespace
}  // namespace weightsync::kernels
