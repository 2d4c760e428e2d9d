// Frames that were damaged or forged. They are built from docs/formats.md, without the codec's own header
// code.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <xxhash.h>

#include <algorithm>
#include <functional>

#include "agent/delta/frame.h"
#include "agent/kernels/elements.h"
#include "tests/agent/kernels/reference.h"
#include "tests/agent/kernels/test_tensor.h"

namespace weightsync::kernels {
namespace {

using testing::AllOf;
using testing::HasSubstr;

template <typename T>
std::string Bytes(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string WithValidChecksum(std::string frame) {
  const uint64_t seed = LoadElement<uint64_t>(frame.data());
  return frame.replace(8, 8, Bytes(XXH3_64bits_withSeed(frame.data() + 16, frame.size() - 16, seed)));
}

std::string Forge(uint8_t encoding, uint8_t width, uint32_t elements, uint32_t count,
                  const std::string& payload) {
  return WithValidChecksum("WSYN" + Bytes<uint16_t>(2) + Bytes(encoding) + Bytes(width) + Bytes<uint64_t>(0) +
                           Bytes<uint64_t>(7) + Bytes<uint64_t>(8) + Bytes<uint64_t>(9) + Bytes(elements) +
                           Bytes(count) + payload);
}

std::string Stored(uint32_t plain, const std::string& stored) {
  return Bytes(plain) + Bytes<uint32_t>(stored.size()) + stored;
}

std::string Plain(const std::string& plane) { return Stored(plane.size(), plane); }

// In the order in which they are read. Spaces are for the eye.
std::string Bits(std::string digits) {
  std::erase(digits, ' ');
  std::string bytes((digits.size() + 7) / 8, 0);
  for (size_t i = 0; i < digits.size(); ++i) bytes[i / 8] |= (digits[i] - '0') << i % 8;
  return bytes;
}

// A zstd frame of one run-length block.
std::string ZstdRun(uint32_t length) {
  return Bytes<uint32_t>(0xfd2fb528) + Bytes<uint16_t>(0x3800) + Bytes(length << 3 | 3).substr(0, 3) + "\1";
}

// From a copy with no spare capacity, so that a sanitizer sees any read past the frame.
absl::Status Decode(std::string_view bytes, Changes& changes) {
  const std::vector<char> exact(bytes.begin(), bytes.end());
  const std::string_view frame(exact.data(), exact.size());
  const absl::StatusOr<delta::FrameHeader> header = delta::CheckFrame(frame);
  if (!header.ok() || header->encoding == delta::Encoding::kWhole) return header.status();
  return delta::DecodeSparse(*header, frame, changes);
}

std::string Refusal(std::string_view frame) {
  Changes changes;
  const absl::Status status = Decode(frame, changes);
  EXPECT_EQ(status.code(), absl::StatusCode::kDataLoss);
  return std::string(status.message());
}

std::string SparseFrame(int width, Random& random, delta::Encoding encoding = delta::Encoding::kSparse) {
  const TestTensor base(width, {8000}, random);
  TestTensor now = base;
  Perturb(now.view(), base.const_view(), 0.05, random);
  return delta::EncodeSparse({1, 2, 3}, 8000, reference::Diff(now.const_view(), base.const_view()), encoding)
      .value_or("");
}

TEST(FrameBytesTest, AreAsDocumented) {
  Changes changes{2, 2, {3, 20}, {std::byte{0xff}, std::byte{0xff}, std::byte{0x06}, std::byte{0x00}}};
  const std::string gaps = "0 110000  1 001  110 000";
  for (const std::string& frame :
       {Forge(1, 2, 1000, 2, Bits(gaps + "10  10  0 000000 01  1 100000 01 01")),
        Forge(2, 2, 1000, 2, Bits(gaps) + Plain("\xff\6") + Plain(Bytes<uint16_t>(0x00ff)))}) {
    Changes decoded;
    ASSERT_EQ(Decode(frame, decoded), absl::OkStatus());
    EXPECT_TRUE(reference::SameChanges(decoded, changes));
  }
  EXPECT_EQ(delta::EncodeWhole({7, 8, 9}, ConstView::Dense(changes.differences.data(), 2, {2})),
            Forge(0, 2, 2, 2, Bytes<uint32_t>(0x0006ffff)));
}

TEST(MalformedFrameTest, EveryTruncationAndBitFlipIsRefused) {
  Random random(5);
  const TestTensor piece(2, {10, 20}, random);
  for (std::string frame : {delta::EncodeWhole({1, 2, 3}, piece.const_view()), SparseFrame(2, random)}) {
    ASSERT_TRUE(delta::CheckFrame(frame).ok());
    for (size_t size = 0; size < frame.size(); ++size) ASSERT_NE(Refusal(frame.substr(0, size)), "") << size;
    for (size_t bit = 0; bit < 8 * frame.size(); ++bit) {
      frame[bit / 8] ^= 1 << bit % 8;
      ASSERT_TRUE(absl::IsDataLoss(delta::CheckFrame(frame).status())) << bit;
      frame[bit / 8] ^= 1 << bit % 8;
    }
    EXPECT_THAT(Refusal(frame + '\0'), HasSubstr("checksum"));
  }
}

TEST(MalformedFrameTest, AnotherFormatVersionIsNamedWithOurs) {
  EXPECT_THAT(Refusal("WSYN" + Bytes<uint16_t>(258)),
              AllOf(HasSubstr("version 258"), HasSubstr("reads version 2")));
}

TEST(MalformedFrameTest, ForgeriesAreRefusedWithTheReason) {
  const std::string none = Plain("");
  const auto sparse = [](uint32_t count, const std::string& bits) {
    return Forge(1, 2, 300, count, Bits(bits));
  };
  const auto values = [](uint32_t count, const std::string& planes) {
    return Forge(2, 2, 300, count, Bits("0 000000" + std::string(count, '1')) + planes);
  };
  const std::string zero = "0 000000 1 ";  // A list of that one number.
  const auto zeros = [](size_t count) { return std::string(count, '0'); };
  const std::pair<std::string, std::string> cases[] = {
      {std::string(100, 'x'), "not a frame"},
      {Forge(3, 2, 1, 1, "ab"), "encoding, 3, is unknown"},
      {values(1, Plain("a")), "of its values is missing"},
      {values(2, Plain("ab") + Plain("a")), "of its values is too short"},
      {values(1, Plain("a") + Plain("a") + none), "8 bytes follow"},
      {Forge(0, 0, 1, 1, ""), "0 bytes wide"},
      {Forge(0, 3, 1, 1, "abc"), "3 bytes wide"},
      {Forge(0, 16, 1, 1, std::string(16, 'x')), "16 bytes wide"},
      {Forge(0, 2, 0, 0, ""), "piece has 0 bytes"},
      {Forge(1, 1, delta::kMaxPieceBytes + 1, 0, none + none + none), "piece has 67108865 bytes"},
      {Forge(0, 8, 0x20000001, 0x20000001, "12345678"), "piece has 4294967304 bytes"},
      {Forge(0, 2, 2, 2, "abc"), "carries 2 elements in 3 bytes"},
      {Forge(0, 2, 2, 1, "abcd"), "carries 1 elements"},
      {sparse(301, ""), "carries 301 elements"},
      {sparse(1, zeros(4800)), "in 600 bytes"},
      {sparse(0, zeros(16)), "2 bytes follow"},
      {values(1, Stored(0xffffffff, ZstdRun(1))), "values claims 4294967295 bytes"},
      {values(1, Stored(1, "ab")), "larger compressed"},
      {values(2, Plain("ab").substr(0, 9)), "runs past the end"},
      {values(50, Stored(50, "not zstd")), "not one zstd frame"},
      {values(50, Stored(50, ZstdRun(25) + ZstdRun(25))), "not one zstd frame"},
      {values(50, Stored(50, ZstdRun(100'000))), "does not decompress"},
      {values(50, Stored(50, ZstdRun(49))), "decompresses to 49 bytes"},
      {sparse(1, ""), "gaps do not name"},
      {sparse(2, zero + zeros(200)), "gaps do not name"},
      {sparse(1, "0 000000" + zeros(300) + "1 0 0"), "gaps do not name"},         // Position 300.
      {sparse(1, "0 000001 01" + zeros(32) + "0 0"), "gaps do not name"},         // 2^32, which would wrap.
      {sparse(1, "0 100001 1" + zeros(33) + "0 0"), "gaps do not name"},          // Rice's order 33.
      {sparse(1, "1 000000" + zeros(64) + "1" + zeros(66)), "gaps do not name"},  // A number of 65 bits.
      {sparse(1, "0 001000 1"), "gaps do not name"},                              // No suffix.
      {sparse(1, zero), "does not hold 1 differences"},
      {sparse(2, zero + "1 00 11"), "does not hold 2 differences"},  // Three large ones.
      {sparse(1, zero + "0 1 0 000000 01" + zero), "does not hold 1 differences"},
      {sparse(1, zero + "0 1" + zero), "does not hold 1 differences"},
      {sparse(1, zero + "0 1" + zero + "0 111100 1 011111111111111"),
       "does not hold 1 differences"},  // +2^15.
  };
  for (const auto& [frame, reason] : cases) EXPECT_THAT(Refusal(frame), HasSubstr(reason));
}

TEST(MalformedFrameTest, MutationsWithAValidChecksumNeverYieldBadPositions) {
  Random random(6);
  int accepted = 0;
  for (const int width : kWidths) {
    const std::string originals[] = {SparseFrame(width, random),
                                     SparseFrame(width, random, delta::Encoding::kValues)};
    for (int trial = 0; trial < 3000; ++trial) {
      std::string frame = originals[trial / 1500];
      if (trial % 8 == 0) frame.resize(48 + random() % (frame.size() - 40));
      // Half of the trials hit the header's sizes and the first bits.
      const size_t reach = trial % 2 == 0 ? frame.size() - 40 : 16;
      for (int edit = 0; edit <= trial % 3; ++edit)
        frame[40 + random() % reach] = static_cast<char>(random());

      Changes changes;
      const absl::Status status = Decode(WithValidChecksum(frame), changes);
      if (absl::IsDataLoss(status)) continue;
      ASSERT_EQ(status, absl::OkStatus());
      ++accepted;
      ASSERT_EQ(changes.count, LoadElement<uint32_t>(frame.data() + 44));
      ASSERT_GE(changes.positions.size(), changes.count);
      ASSERT_GE(changes.differences.size(), changes.count * width);
      changes.positions.resize(changes.count);
      changes.positions.push_back(LoadElement<uint32_t>(frame.data() + 40));  // The piece's size.
      ASSERT_TRUE(std::adjacent_find(changes.positions.begin(), changes.positions.end(),
                                     std::greater_equal()) == changes.positions.end());
    }
  }
  EXPECT_GT(accepted, 100) << "Too few mutations got far enough to be checked.";
}

}  // namespace
}  // namespace weightsync::kernels
