// Every implementation of Kernels against the reference.

#include <gtest/gtest.h>

#include <bit>
#include <limits>

#include "agent/kernels/kernels.h"
#include "tests/agent/kernels/placed_kernels.h"
#include "tests/agent/kernels/reference.h"
#include "tests/agent/kernels/test_tensor.h"
#include "tests/doubles/test_gpu.h"

namespace weightsync::kernels {
namespace {

// Rows on both sides of every vector, word, segment and tile size, and of the four-row loop.
std::vector<Dims> Extents() {
  std::vector<Dims> extents = {{4096},
                               {4097},
                               {8300},
                               {2, 4200},
                               {5, 2049},
                               {150, 1},
                               {70, 67},
                               {9, 1, 4},
                               {3, 6, 33},
                               {7, 2, 1, 65},
                               {2, 3, 5, 3},
                               {1, 1, 1, 1},
                               {2, 2, 2, 2, 2, 2, 2, 3}};
  for (const int64_t columns : {1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 32, 63, 64, 65, 127, 128, 191, 513}) {
    extents.push_back({columns});
    extents.push_back({1 + columns % 9, columns});
  }
  return extents;
}

// A CPU's kernels, or else a device's.
struct Subject {
  const HostKernels* cpu = nullptr;
  Placement placement;
};

void PrintTo(const Subject& subject, std::ostream* out) {
  *out << (subject.cpu != nullptr ? subject.cpu->name() : subject.placement.name);
}

std::vector<Subject> CpuSubjects() {
  std::vector<Subject> subjects;
  for (const HostKernels* kernels : SupportedCpuKernels()) subjects.push_back({kernels});
  return subjects;
}

std::vector<Subject> DeviceSubjects() {
  std::vector<Subject> subjects;
  for (const Placement& placement : kPlacements) subjects.push_back({nullptr, placement});
  return subjects;
}

class KernelsTest : public testing::TestWithParam<Subject> {
 protected:
  void SetUp() override {
    if (kernels_ != nullptr) return;
    SKIP_WITHOUT_GPUS(1);
    placed_ = PlaceViews(OpenTestGpu(), GetParam().placement);
    kernels_ = placed_.get();
  }

  void TearDown() override {
    if (kernels_ == nullptr) return;
    EXPECT_EQ(kernels_->status(), absl::OkStatus());
  }

  template <typename Check>
  void ForEachLayout(Check check) {
    for (const int width : kWidths) {
      for (const Dims& extent : Extents()) {
        SCOPED_TRACE(testing::Message() << "width " << width << ", extent " << ToString(extent));
        check(TestTensor::Scattered(width, extent, random_), TestTensor::Scattered(width, extent, random_));
      }
    }
  }

  const Kernels* kernels_ = GetParam().cpu;
  std::unique_ptr<Kernels> placed_;
  Random random_{1};
};

class HostKernelsTest : public KernelsTest {};

TEST_P(KernelsTest, FingerprintMatchesTheReference) {
  ForEachLayout([&](const TestTensor& tensor, const TestTensor&) {
    const ConstView view = tensor.const_view();
    Dims origin(view.extent.size());
    for (int64_t& index : origin) index = random_() % (1 << 30);
    const uint64_t salt = random_();
    EXPECT_EQ(kernels_->Fingerprint(view, origin, salt), reference::Fingerprint(view, origin, salt));
  });
}

TEST_P(KernelsTest, FingerprintDoesNotOverflowOnTheLargestLanes) {
  const std::vector<std::byte> ones(5 * 600 * 8, std::byte{0xff});
  for (const int width : kWidths) {
    const auto view = ConstView::Dense(ones.data(), width, {5, 600});
    EXPECT_EQ(kernels_->Fingerprint(view, {0, 0}, 3), reference::Fingerprint(view, {0, 0}, 3));
  }
}

TEST_P(HostKernelsTest, DiffMatchesTheReference) {
  Changes changes;  // Reused across widths and sizes, as a worker thread does.
  ForEachLayout([&](TestTensor now, const TestTensor& base) {
    for (const double density : {1.0, 0.0, 0.02, 0.4}) {
      Perturb(now.view(), base.const_view(), density, random_);
      const Changes expected = reference::Diff(now.const_view(), base.const_view());
      ASSERT_EQ(GetParam().cpu->Diff(now.const_view(), base.const_view(), expected.count, changes),
                expected.count);
      EXPECT_TRUE(reference::SameChanges(changes, expected)) << "density " << density;
    }
  });
}

TEST_P(HostKernelsTest, DiffStillCountsPastTheLimit) {
  ForEachLayout([&](TestTensor now, const TestTensor& base) {
    Perturb(now.view(), base.const_view(), 0.3, random_);
    const int64_t count = reference::Diff(now.const_view(), base.const_view()).count;
    for (const int64_t limit : {int64_t{0}, count / 2}) {
      Changes changes;
      EXPECT_EQ(GetParam().cpu->Diff(now.const_view(), base.const_view(), limit, changes), count);
    }
  });
}

TEST_P(HostKernelsTest, DiffStopsListingPastTheLimit) {
  const TestTensor now(2, {100'000}, random_), base(2, {100'000}, random_);
  Changes changes;
  EXPECT_GT(GetParam().cpu->Diff(now.const_view(), base.const_view(), 100, changes), 99'000);
  EXPECT_LT(changes.positions.size(), 10'000);
}

TEST_P(HostKernelsTest, DiffComparesFloatsByTheirBits) {
  std::vector<float> base(100, std::numeric_limits<float>::quiet_NaN());
  base[3] = 0.0F;
  std::vector<float> now = base;
  now[3] = -0.0F;
  now[40] = std::bit_cast<float>(std::bit_cast<uint32_t>(base[40]) + 1);  // Another NaN.
  const auto view = [](const std::vector<float>& values) {
    return ConstView::Dense(reinterpret_cast<const std::byte*>(values.data()), 4, {100});
  };
  Changes changes;
  ASSERT_EQ(GetParam().cpu->Diff(view(now), view(base), 100, changes), 2);
  EXPECT_EQ(changes.positions[0], 3);
  EXPECT_EQ(changes.positions[1], 40);
}

TEST_P(HostKernelsTest, PatchGoesForwardAndBackAndSparesThePadding) {
  ForEachLayout([&](TestTensor now, TestTensor base) {
    Perturb(now.view(), base.const_view(), 0.3, random_);
    const Changes changes = reference::Diff(now.const_view(), base.const_view());
    const TestTensor original = base;
    TestTensor expected = base;
    Perturb(expected.view(), now.const_view(), 0, random_);

    GetParam().cpu->Patch(base.view(), changes, Direction::kForward);
    EXPECT_TRUE(base.memory() == expected.memory());
    GetParam().cpu->Patch(base.view(), changes, Direction::kBackward);
    EXPECT_TRUE(base.memory() == original.memory());
  });
}

TEST_P(HostKernelsTest, PatchSetsValues) {
  ForEachLayout([&](TestTensor now, TestTensor base) {
    Perturb(now.view(), base.const_view(), 0.3, random_);
    Changes changes = reference::Diff(now.const_view(), base.const_view());
    const auto values = View::Dense(changes.differences.data(), changes.width, {changes.count});
    for (int64_t i = 0; i < changes.count; ++i)
      reference::Set(values, i, reference::Get(now.const_view(), changes.positions[i]));

    GetParam().cpu->Patch(base.view(), changes, Direction::kSet);
    EXPECT_TRUE(reference::Elements(base.const_view()) == reference::Elements(now.const_view()));
  });
}

TEST_P(HostKernelsTest, EqualIgnoresThePaddingAndSeesTheLastBit) {
  ForEachLayout([&](TestTensor now, const TestTensor& base) {
    Perturb(now.view(), base.const_view(), 0, random_);
    EXPECT_TRUE(GetParam().cpu->Equal(now.const_view(), base.const_view()));
    const int64_t last = now.view().elements() - 1;
    const uint64_t top_bit = uint64_t{1} << (8 * now.view().width - 1);
    reference::Set(now.view(), last, reference::Get(now.const_view(), last) ^ top_bit);
    EXPECT_FALSE(GetParam().cpu->Equal(now.const_view(), base.const_view()));
  });
}

TEST_P(KernelsTest, CopySparesThePadding) {
  ForEachLayout([&](TestTensor to, const TestTensor& from) {
    TestTensor expected = to;
    Perturb(expected.view(), from.const_view(), 0, random_);
    kernels_->Copy(to.view(), from.const_view());
    EXPECT_TRUE(to.memory() == expected.memory());
  });
}

// Computed from docs/formats.md with Python's integers. The reference shares the kernels' keys, so only
// these pin them. A change here needs a new format version.
TEST_P(KernelsTest, FingerprintMatchesTheTestVectors) {
  struct Vector {
    int width;
    uint64_t salt;
    Dims origin;
    Dims extent;
    uint64_t fingerprint;
  };
  const Vector vectors[] = {
      {2, 0x0, {0}, {1}, 0x00000852a17744fc},
      {1, 0x1, {5}, {300}, 0x000045b1ca7246d5},
      {2, 0x123456789abcdef, {0, 0}, {5, 70}, 0x913a9de460cc7b89},
      {2, 0x123456789abcdef, {4096, 2000000000}, {5, 70}, 0xaba1d1a3e0c7842d},
      {4, 0xffffffffffffffff, {1, 2, 3}, {2, 3, 37}, 0xb66107f446581f3a},
      {8, 0x2a, {7, 0, 1, 9}, {2, 1, 3, 19}, 0xf7037ee19882a8b5},
  };
  for (const auto& [width, salt, origin, extent, fingerprint] : vectors) {
    std::vector<std::byte> bytes(Product(extent) * width);
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>((37 * i + 11) % 251);
    EXPECT_EQ(kernels_->Fingerprint(ConstView::Dense(bytes.data(), width, extent), origin, salt),
              fingerprint);
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, HostKernelsTest, testing::ValuesIn(CpuSubjects()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Cpu, KernelsTest, testing::ValuesIn(CpuSubjects()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Device, KernelsTest, testing::ValuesIn(DeviceSubjects()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace weightsync::kernels
