// The lists that an agent writes into a rank's window, and the results that the rank writes back.
// docs/formats.md describes them.
#pragma once

#include <cstdint>

namespace weightsync::list {

inline constexpr int kMaxAxes = 8;
inline constexpr int64_t kMaxSteps = 4096;
// Of one step's box, in the step's type.
inline constexpr int64_t kMaxStepBytes = 1 << 20;
// Lists, results and changes begin at multiples of this.
inline constexpr int64_t kAlignment = 64;

// Memory is known by number. Higher numbers are arenas, which the agent names as it shares them.
inline constexpr uint32_t kHostWindow = 0;
inline constexpr uint32_t kDeviceWindow = 1;
inline constexpr uint32_t kFirstArena = 2;

// Each is one pass over a box of a shard. Any of them may also fingerprint the box, as it is afterwards.
enum class Op : uint8_t {
  kFingerprint,  // Does nothing else.
  kRead,         // Copies the box to `data`.
  kDiff,         // Lists the elements whose bits differ from those in `data`.
  kMarked,       // Lists the elements that the rank has marked.
  kWrite,        // Copies `data` to the box.
  kAdd,          // Adds the listed numbers to their elements, as integers that wrap.
  kSet,          // Stores the listed numbers in their elements.
};

constexpr bool Writes(Op op) { return op >= Op::kWrite; }
constexpr bool HasData(Op op) { return op == Op::kRead || op == Op::kDiff || op == Op::kWrite; }
constexpr bool Lists(Op op) { return op == Op::kDiff || op == Op::kMarked; }
constexpr bool Patches(Op op) { return op == Op::kAdd || op == Op::kSet; }

// The floats that are cast to one another. Anything else is only bits.
enum class Type : uint8_t { kBits, kFloat16, kBfloat16, kFloat32, kFloat64 };

// Followed by an Axis for each of `axes`.
struct Step {
  Op op;
  uint8_t axes;
  // Of the elements as they are listed, fingerprinted and laid in `data`. Only an op that does not write
  // may ask for another float than the shard's.
  Type type;
  uint8_t width;
  uint8_t keyed;  // 1 asks for the fingerprint.
  // Not 0: look for a NaN or an infinity, which is a number of this many bytes whose bits under
  // `special_mask` equal `special`. An 8-byte number is tested by its upper four bytes.
  uint8_t screen_width;
  uint16_t unused;
  uint32_t shard;
  uint32_t memory;  // That `data` is in.
  uint64_t data;    // Where the box's first element is in that memory.
  // In the list's own memory: `count` positions of 4 bytes, which are rising row-major indices into the
  // box, and then, from ValuesAt(count), as many numbers of `width` bytes.
  uint32_t changes;
  // For an op that lists, how many changes there is room for.
  uint32_t count;
  uint64_t salt;
  uint32_t special_mask;
  uint32_t special;
};
static_assert(sizeof(Step) == 48);

struct Axis {
  uint32_t offset;  // In the shard.
  uint32_t extent;
  uint32_t origin;  // In the canonical tensor, for the fingerprint's keys.
  uint32_t stride;  // In `data`, in elements. That of the last axis is 1.
};

inline constexpr uint32_t kAllFinite = ~uint32_t{0};

// One for each step, from the first multiple of kAlignment after the list.
struct Result {
  uint64_t fingerprint;
  // How many elements differ or are marked. They are listed only if there is room for all.
  uint32_t count;
  uint32_t non_finite;  // The row-major index of the first, or kAllFinite.
  uint64_t done;        // The agent sets it to 0, and the rank to 1.
};

constexpr int64_t Aligned(int64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }
constexpr int64_t ValuesAt(int64_t count) { return Aligned(count * int64_t{sizeof(uint32_t)}); }
constexpr int64_t ChangesBytes(int64_t count, int width) { return ValuesAt(count) + Aligned(count * width); }
constexpr int64_t StepBytes(int64_t axes) { return int64_t{sizeof(Step)} + axes * int64_t{sizeof(Axis)}; }

}  // namespace weightsync::list
