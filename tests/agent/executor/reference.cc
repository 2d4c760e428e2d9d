#include "tests/agent/executor/reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <utility>

#include "agent/kernels/keys.h"

namespace weightsync::executor {
namespace {

using list::Op;
using list::Type;

struct Format {
  explicit Format(Type type)
      : exponent_bits(type == Type::kFloat16   ? 5
                      : type == Type::kFloat64 ? 11
                                               : 8),
        mantissa_bits(type == Type::kFloat16    ? 10
                      : type == Type::kBfloat16 ? 7
                      : type == Type::kFloat32  ? 23
                                                : 52) {}

  double Decode(uint64_t bits) const {
    const uint64_t size = bits & (sign - 1);
    const auto exponent = static_cast<int>(size >> mantissa_bits);
    const auto mantissa = static_cast<double>(size % unit + (exponent == 0 ? 0 : unit));
    const double value = size > infinity ? NAN
                         : size == infinity
                             ? INFINITY
                             : std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
    return (bits & sign) != 0 ? -value : value;
  }

  uint64_t Encode(double value) const {
    if (std::isnan(value)) return infinity | unit / 2;
    const uint64_t own_sign = std::signbit(value) ? sign : 0;
    if (std::isinf(value)) return own_sign | infinity;
    const int exponent = std::max(value == 0 ? -bias : std::ilogb(value), 1 - bias);
    // To nearest even. A mantissa that overflows carries into the exponent.
    const auto mantissa =
        static_cast<uint64_t>(std::nearbyint(std::ldexp(std::abs(value), mantissa_bits - exponent)));
    return own_sign | std::min((exponent + bias - 1) * unit + mantissa, infinity);
  }

  int exponent_bits;
  int mantissa_bits;
  int bias = (1 << (exponent_bits - 1)) - 1;
  uint64_t unit = uint64_t{1} << mantissa_bits;
  uint64_t sign = unit << exponent_bits;
  uint64_t infinity = sign - unit;
};

uint64_t Cast(uint64_t bits, Type from, Type to) {
  if (from == to) return bits;
  return Format(to).Encode(Format(from).Decode(bits));
}

// As a checkpoint of `dtype` holds it.
float Rounded(uint64_t bits, Type type, Type dtype) {
  return static_cast<float>(Format(dtype).Decode(Cast(bits, type, dtype)));
}

// NOLINTBEGIN(*-int-to-ptr)
struct BlockElement {
  // The float at a row-major row and a column.
  BlockElement(const Blocks& blocks, int64_t row, int64_t column)
      : entry(reinterpret_cast<std::byte*>(blocks.table)) {
    const auto* element = reinterpret_cast<const std::byte*>(blocks.floats);
    for (int i = blocks.axes - 1; i >= 0; --i) {
      const Blocks::Axis& axis = blocks.axis[i];
      const int64_t index =
          i == blocks.axes - 1 ? column : std::exchange(row, row / axis.extent) % axis.extent;
      element += index * axis.stride * blocks.width();
      entry += (axis.phase + index) / axis.block * axis.table_stride * sizeof(float);
    }
    value = Rounded(LoadBits(element, blocks.width()), blocks.type, blocks.dtype);
  }

  std::byte* entry;
  float value;
};
// NOLINTEND(*-int-to-ptr)

// The code of the size that is nearest, or the even one of two.
uint32_t Nearest(double size, int mantissa_bits, int bias) {
  const auto size_of = [&](uint32_t code) {
    const int exponent = static_cast<int>(code) >> mantissa_bits, unit = 1 << mantissa_bits;
    return std::ldexp(code % unit + (exponent == 0 ? 0 : unit), std::max(exponent, 1) - bias - mantissa_bits);
  };
  uint32_t code = 0;
  for (uint32_t step = 64; step > 0; step /= 2) code += size_of(code + step) <= size ? step : 0;
  const double middle = (size_of(code) + size_of(code + 1)) / 2;
  return code + (size > middle || (size == middle && code % 2 == 1) ? 1 : 0);
}

uint32_t CodeOf(const Encoding& encoding, int64_t row, int64_t column) {
  const auto [code, multiplies, rounds, adds_zero, low, high] = encoding.arithmetic;
  const BlockElement element(encoding.blocks, row, column);
  const auto factor = std::bit_cast<float>(static_cast<uint32_t>(LoadBits(element.entry, sizeof(float))));
  float value = multiplies ? element.value * factor : element.value / factor;
  if (rounds) value = Rounded(std::bit_cast<uint32_t>(value), Type::kFloat32, encoding.blocks.dtype);
  if (adds_zero && value == 0) value = 0;
  if (std::isnan(value) && code == codes::Code::kE4M3) return 0x7f;
  value = std::isnan(value) ? high : std::clamp(value, low, high);
  if (code == codes::Code::kInt4) return static_cast<uint32_t>(std::nearbyint(value) + 8);
  const uint32_t sign = std::signbit(value) ? 1 : 0;
  return code == codes::Code::kE4M3 ? sign << 7 | Nearest(std::abs(value), 3, 7)
                                    : sign << 3 | Nearest(std::abs(value), 1, 1);
}

uint64_t EncodedAt(const Task& task, int64_t position) {
  const Encoding& encoding = *task.encoding;
  const int64_t columns = task.extent[task.axes - 1],
                groups = encoding.tail == 0 ? 1 : task.extent[task.axes - 2];
  const int64_t packing = codes::PackingOf(encoding.arithmetic.code);
  const int64_t first = (position / columns % groups * encoding.tail + position % columns) * packing;
  uint64_t bits = 0;
  for (int64_t i = 0; i < packing && first + i < encoding.blocks.columns().extent; ++i)
    bits |= uint64_t{CodeOf(encoding, position / columns / groups, first + i)} << (4 * i);
  return bits;
}

std::byte* ElementAt(const Task& task, int64_t position) {
  if (task.arrangement == nullptr)
    return task.box + OffsetOf(task, task.box_strides, position) * task.box_width;
  const Arrangement& arrangement = *task.arrangement;
  std::byte* element = task.box;
  for (int axis = task.axes - 1; axis >= 0; position /= task.extent[axis--]) {
    int64_t index = arrangement.offset[axis] + position % task.extent[axis];
    for (int digit = arrangement.ends[axis] - 1; index > 0; index /= arrangement.extents[digit--])
      element += index % arrangement.extents[digit] * arrangement.strides[digit] * task.box_width;
  }
  return element;
}

uint64_t Weight(const Task& task, int64_t position, uint64_t bits) {
  const int last = task.axes - 1;
  const auto column = static_cast<uint32_t>(task.origin[last] + position % task.extent[last]);
  uint64_t weight =
      ((bits & 0xffffffff) + 1) * kernels::ColumnKey(kernels::AxisSeed(task.salt, last, 0), column);
  if (task.width == 8)
    weight += ((bits >> 32) + 1) * kernels::ColumnKey(kernels::AxisSeed(task.salt, last, 1), column);
  for (int axis = last - 1; axis >= 0; --axis) {
    position /= task.extent[axis + 1];
    weight *= kernels::RowKey(kernels::AxisSeed(task.salt, axis, 0),
                              task.origin[axis] + position % task.extent[axis]);
  }
  return weight;
}

bool IsNonFinite(const Task& task, uint64_t bits) {
  for (int byte = task.screen_width == 8 ? 4 : 0; byte < task.width; byte += task.screen_width) {
    if ((bits >> (8 * byte) & task.special_mask) == task.special) return true;
  }
  return false;
}

void Patch(const Task& task) {
  for (int64_t i = 0; i < task.count; ++i) {
    std::byte* const element = ElementAt(task, task.positions[i]);
    const uint64_t kept = task.op == Op::kAdd ? LoadBits(element, task.width) : 0;
    StoreBits(element, task.width, kept + LoadBits(task.values + i * task.width, task.width));
  }
}

bool IsMarked(const Task& task, int64_t offset) {
  const int64_t bit = task.first_mark + offset;
  return task.marks != nullptr && (LoadBits(task.marks + bit / 8, 1) >> (bit % 8) & 1) != 0;
}

}  // namespace

int64_t OffsetOf(const Task& task, const int64_t* strides, int64_t position) {
  int64_t offset = 0;
  for (int axis = task.axes - 1; axis > 0; position /= task.extent[axis--])
    offset += position % task.extent[axis] * strides[axis];
  return offset + position * strides[0];
}

uint64_t LoadBits(const std::byte* data, int width) {
  uint64_t bits = 0;
  std::memcpy(&bits, data, width);
  return bits;
}

void StoreBits(std::byte* data, int width, uint64_t bits) { std::memcpy(data, &bits, width); }

void MeasureReference(const Blocks& blocks) {
  std::map<std::byte*, float> sizes;
  for (int64_t row = 0; row < blocks.rows(); ++row) {
    for (int64_t column = 0; column < blocks.columns().extent; ++column) {
      const BlockElement element(blocks, row, column);
      float& size = sizes[element.entry];
      if (std::isnan(element.value) || std::abs(element.value) > size) size = std::abs(element.value);
    }
  }
  for (const auto& [entry, size] : sizes)
    StoreBits(entry, sizeof(float), Format(Type::kFloat32).Encode(size));
}

uint64_t BitsOf(double value, Type type) { return Format(type).Encode(value); }

void RunReference(Task& task) {
  if (list::Patches(task.op)) Patch(task);
  list::Result& result = task.result;
  for (int64_t position = 0; position < task.elements; ++position) {
    const int64_t offset = OffsetOf(task, task.box_strides, position);
    std::byte* const element = task.encoding == nullptr ? ElementAt(task, position) : nullptr;
    std::byte* const data = list::HasData(task.op)
                                ? task.data + OffsetOf(task, task.data_strides, position) * task.width
                                : nullptr;
    if (task.op == Op::kWrite) StoreBits(element, task.width, LoadBits(data, task.width));
    const uint64_t bits = element == nullptr
                              ? EncodedAt(task, position)
                              : Cast(LoadBits(element, task.box_width), task.box_type, task.type);
    if (task.op == Op::kRead) StoreBits(data, task.width, bits);
    if (task.op == Op::kDiff ? bits != LoadBits(data, task.width)
                             : task.op == Op::kMarked && IsMarked(task, offset)) {
      if (result.count < task.count) {
        task.positions[result.count] = static_cast<uint32_t>(position);
        StoreBits(task.values + int64_t{result.count} * task.width, task.width, bits);
      }
      ++result.count;
    }
    if (task.keyed) result.fingerprint += Weight(task, position, bits);
    if (task.screen_width != 0 && result.non_finite == list::kAllFinite && IsNonFinite(task, bits))
      result.non_finite = static_cast<uint32_t>(position);
  }
}

}  // namespace weightsync::executor
