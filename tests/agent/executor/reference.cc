#include "tests/agent/executor/reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>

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
    std::byte* const element = task.box + OffsetOf(task, task.box_strides, task.positions[i]) * task.width;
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

void RunReference(Task& task) {
  if (list::Patches(task.op)) Patch(task);
  list::Result& result = task.result;
  for (int64_t position = 0; position < task.elements; ++position) {
    const int64_t offset = OffsetOf(task, task.box_strides, position);
    std::byte* const element = task.box + offset * task.box_width;
    std::byte* const data = list::HasData(task.op)
                                ? task.data + OffsetOf(task, task.data_strides, position) * task.width
                                : nullptr;
    if (task.op == Op::kWrite) StoreBits(element, task.width, LoadBits(data, task.width));
    const uint64_t bits = Cast(LoadBits(element, task.box_width), task.box_type, task.type);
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
