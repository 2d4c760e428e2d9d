// The delta decoder. An input is a frame, whose checksum is put right so that mutations reach the payload.

#include <algorithm>
#include <functional>
#include <future>

#include "agent/delta/frame.h"
#include "tests/agent/kernels/reference.h"
#include "tests/agent/kernels/test_tensor.h"
#include "tests/fuzz/target.h"

namespace weightsync::fuzz {
namespace {

// Larger pieces are decoded but not patched, which would take most of the time.
constexpr int64_t kMostPatchedElements = 4096;

void CheckBounds(const delta::FrameHeader& header, const kernels::Changes& changes) {
  REQUIRE(changes.width == header.width && changes.count == header.count);
  REQUIRE(std::ssize(changes.positions) >= changes.count);
  REQUIRE(std::ssize(changes.differences) >= changes.count * changes.width);
  const std::span positions(changes.positions.data(), changes.count);
  REQUIRE(std::ranges::adjacent_find(positions, std::greater_equal()) == positions.end());
  REQUIRE(positions.empty() || positions.back() < header.elements);
}

void CheckRoundTrip(const delta::FrameHeader& header, const kernels::Changes& changes) {
  const auto frame = delta::EncodeSparse(header.label, header.elements, changes, header.encoding);
  if (!frame) return;  // Another encoder may pack the changes better than ours.
  const absl::StatusOr<delta::FrameHeader> again = delta::CheckFrame(*frame);
  kernels::Changes decoded;
  REQUIRE(again.ok() && delta::DecodeSparse(*again, *frame, decoded).ok());
  REQUIRE(reference::SameChanges(decoded, changes));
}

// On rows with padding between them, in memory that ends with the last element.
void CheckPatch(const delta::FrameHeader& header, const kernels::Changes& changes) {
  const int64_t rows = header.elements % 5 == 0 ? 5 : 1;
  const int64_t columns = header.elements / rows;
  const std::vector<std::byte> base((rows * (columns + 1) - 1) * header.width, std::byte{0xa5});
  const auto view_of = [&](std::vector<std::byte>& memory) {
    return View{memory.data(), header.width, {rows, columns}, {columns + 1, 1}};
  };
  const kernels::Direction direction = delta::DirectionOf(header.encoding);

  std::vector<std::byte> expected = base;
  const View model = view_of(expected);
  const auto carried = ConstView::Dense(changes.differences.data(), header.width, {changes.count});
  for (int64_t i = 0; i < changes.count; ++i) {
    const uint64_t old =
        direction == kernels::Direction::kSet ? 0 : reference::Get(model.AsConst(), changes.positions[i]);
    reference::Set(model, changes.positions[i], old + reference::Get(carried, i));
  }
  std::vector<std::byte> patched = base;
  kernels::CpuKernels().Patch(view_of(patched), changes, direction);
  REQUIRE(patched == expected);
  if (direction == kernels::Direction::kSet) return;
  kernels::CpuKernels().Patch(view_of(patched), changes, kernels::Direction::kBackward);
  REQUIRE(patched == base);
}

bool DecodeFrame(std::string_view frame) {
  const absl::StatusOr<delta::FrameHeader> header = delta::CheckFrame(frame);
  if (!header.ok()) {
    REQUIRE(absl::IsDataLoss(header.status()));
    return false;
  }
  if (header->encoding == delta::Encoding::kWhole) {
    const auto* data = reinterpret_cast<const std::byte*>(delta::WholePayload(frame).data());
    REQUIRE(delta::EncodeWhole(header->label, ConstView::Dense(data, header->width, {header->elements})) ==
            frame);
    return true;
  }
  kernels::Changes changes;
  if (const absl::Status decoded = delta::DecodeSparse(*header, frame, changes); !decoded.ok()) {
    REQUIRE(absl::IsDataLoss(decoded) && changes.count == 0);
    return false;
  }
  CheckBounds(*header, changes);
  CheckRoundTrip(*header, changes);
  if (header->elements <= kMostPatchedElements) CheckPatch(*header, changes);
  return true;
}

bool RunFrame(std::string_view input) {
  const absl::StatusOr<delta::FrameHeader> fields = delta::ReadHeader(input, delta::Checksummed::kNo);
  if (!fields.ok()) return DecodeFrame(input);
  std::string sealed(input);
  delta::SealFrame(*fields, sealed);
  REQUIRE(sealed == input || !delta::CheckFrame(input).ok());
  // A string's terminator would hide a read of one byte too many.
  const std::vector<char> exact(sealed.begin(), sealed.end());
  // The codec's buffers belong to the thread and only grow, so only a new thread shows an overrun of them.
  const bool new_thread = std::hash<std::string_view>()(input) % 16 == 0;
  return std::async(new_thread ? std::launch::async : std::launch::deferred, DecodeFrame,
                    std::string_view(exact.data(), exact.size()))
      .get();
}

std::vector<std::string> FrameSeeds() {
  kernels::Random random(1);
  std::vector<std::string> seeds;
  for (const int width : kernels::kWidths) {
    seeds.push_back(delta::EncodeWhole({1, 2, 3}, kernels::TestTensor(width, {10}, random).const_view()));
    const kernels::TestTensor base(width, {2000}, random);
    // No change; long gaps; planes that zstd shortens.
    for (const double density : {0.0, 0.003, 0.1}) {
      kernels::TestTensor now = base;
      kernels::Perturb(now.view(), base.const_view(), density, random);
      const kernels::Changes changes = reference::Diff(now.const_view(), base.const_view());
      for (const delta::Encoding encoding : {delta::Encoding::kSparse, delta::Encoding::kValues})
        seeds.push_back(
            delta::EncodeSparse({1, 2, 3}, base.const_view().elements(), changes, encoding).value());
    }
  }
  return seeds;
}

}  // namespace

const Target kFrame = {RunFrame, FrameSeeds, nullptr};

}  // namespace weightsync::fuzz
