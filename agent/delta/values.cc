#include "agent/delta/values.h"

#define ZSTD_STATIC_LINKING_ONLY  // For one parameter's name. Only stable functions are called.
#include <zstd.h>

#include <memory>
#include <new>
#include <span>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "agent/kernels/elements.h"

namespace weightsync::delta {
namespace {

// Byte number N of every value. Each plane is entropy-coded by itself.
using Plane = std::span<const uint8_t>;

struct PlaneSizes {
  uint32_t plain;
  uint32_t stored;  // Equal to `plain` if the plane is not compressed.
};

using Compressor = std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)>;
using Decompressor = std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)>;

// Planes are noise with a skewed histogram: the matches zstd finds in them are chance, and cost both time
// and bytes. So the search takes the longest steps it can, which leaves Huffman coding of the literals.
Compressor NewCompressor() {
  Compressor context(ZSTD_createCCtx(), &ZSTD_freeCCtx);
  if (context == nullptr) throw std::bad_alloc();
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel, 1);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_minMatch, ZSTD_MINMATCH_MAX);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_hashLog, ZSTD_HASHLOG_MIN);
  // Long steps turn Huffman coding off, unless this zstd lets us insist on it.
  if (!ZSTD_isError(ZSTD_CCtx_setParameter(context.get(), ZSTD_c_literalCompressionMode, ZSTD_ps_enable)))
    ZSTD_CCtx_setParameter(context.get(), ZSTD_c_targetLength, ZSTD_TARGETLENGTH_MAX);
  return context;
}

// The plane itself, unless zstd makes it shorter. The result holds until this thread's next call.
Plane Compress(Plane plane) {
  thread_local const Compressor context = NewCompressor();
  thread_local std::vector<uint8_t> scratch;
  constexpr size_t kMinBytes = 32;  // Below this, zstd's own headers outweigh any gain.
  if (plane.size() < kMinBytes) return plane;
  const size_t capacity = ZSTD_compressBound(plane.size());
  uint8_t* out = kernels::GrowTo(scratch, capacity);
  const size_t size = ZSTD_compress2(context.get(), out, capacity, plane.data(), plane.size());
  return ZSTD_isError(size) || size >= plane.size() ? plane : Plane(out, size);
}

absl::StatusOr<Plane> Decompress(std::string_view stored, size_t size, std::vector<uint8_t>& scratch) {
  thread_local const Decompressor context(ZSTD_createDCtx(), &ZSTD_freeDCtx);
  if (context == nullptr) throw std::bad_alloc();
  // One frame of the current format only, which keeps a peer's bytes away from zstd's legacy decoders.
  if (stored.size() < sizeof(uint32_t) || kernels::LoadElement<uint32_t>(stored.data()) != ZSTD_MAGICNUMBER ||
      ZSTD_findFrameCompressedSize(stored.data(), stored.size()) != stored.size()) {
    return absl::DataLossError("is not one zstd frame");
  }
  uint8_t* out = kernels::GrowTo(scratch, size);
  const size_t written = ZSTD_decompressDCtx(context.get(), out, size, stored.data(), stored.size());
  if (ZSTD_isError(written))
    return absl::DataLossError(absl::StrCat("does not decompress (", ZSTD_getErrorName(written), ")"));
  if (written != size)
    return absl::DataLossError(absl::StrCat("decompresses to ", written, " bytes, not ", size));
  return Plane(out, size);
}

// Appends the plane's sizes and its bytes, compressed if that makes them fewer.
void AppendPlane(Plane plane, std::string& out) {
  const Plane stored = Compress(plane);
  const PlaneSizes sizes{static_cast<uint32_t>(plane.size()), static_cast<uint32_t>(stored.size())};
  out.append(reinterpret_cast<const char*>(&sizes), sizeof(sizes));
  if (!stored.empty()) out.append(reinterpret_cast<const char*>(stored.data()), stored.size());
}

// Takes one plane of at most `max_bytes` off the front of `in`. The result points into `in` or `scratch`.
absl::StatusOr<Plane> TakePlane(std::string_view& in, size_t max_bytes, std::vector<uint8_t>& scratch) {
  if (in.size() < sizeof(PlaneSizes)) return absl::DataLossError("is missing");
  const auto sizes = kernels::LoadElement<PlaneSizes>(in.data());
  in.remove_prefix(sizeof(PlaneSizes));
  if (sizes.plain > max_bytes)
    return absl::DataLossError(absl::StrCat("claims ", sizes.plain, " bytes, and may have ", max_bytes));
  if (sizes.stored > sizes.plain) return absl::DataLossError("is larger compressed than plain");
  if (sizes.stored > in.size()) return absl::DataLossError("runs past the end of the frame");
  const std::string_view stored = in.substr(0, sizes.stored);
  in.remove_prefix(sizes.stored);
  if (sizes.stored == sizes.plain)
    return Plane(reinterpret_cast<const uint8_t*>(stored.data()), stored.size());
  return Decompress(stored, sizes.plain, scratch);
}

}  // namespace

void AppendValues(const kernels::Changes& changes, std::vector<uint8_t>& scratch, std::string& frame) {
  uint8_t* const plane = kernels::GrowTo(scratch, changes.count);
  for (int byte = 0; byte < changes.width; ++byte) {
    for (int64_t i = 0; i < changes.count; ++i)
      plane[i] = static_cast<uint8_t>(changes.differences[i * changes.width + byte]);
    AppendPlane({plane, static_cast<size_t>(changes.count)}, frame);
  }
}

absl::Status TakeValues(std::string_view& in, int64_t count, std::vector<uint8_t>& scratch,
                        kernels::Changes& changes) {
  for (int byte = 0; byte < changes.width; ++byte) {
    const absl::StatusOr<Plane> plane = TakePlane(in, count, scratch);
    if (!plane.ok()) return plane.status();
    if (std::ssize(*plane) != count) return absl::DataLossError("is too short");
    std::byte* const values = kernels::GrowTo(changes.differences, count * changes.width);
    for (int64_t i = 0; i < count; ++i) values[i * changes.width + byte] = std::byte{(*plane)[i]};
  }
  return absl::OkStatus();
}

}  // namespace weightsync::delta
