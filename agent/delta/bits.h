// Streams of bits, the lowest of each byte first.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include "agent/kernels/elements.h"

namespace weightsync::delta {

// What one unaligned word holds at any offset within its first byte.
inline constexpr int kWordBits = 56;

constexpr uint64_t LowBits(uint64_t value, int bits) { return value & ((uint64_t{1} << bits) - 1); }

// Writes up to eight bytes past the end of its output. Hot loops copy it to a local, to keep it in registers.
class BitWriter {
 public:
  explicit BitWriter(uint8_t* out) : out_(out) {}

  // `value` has at most `bits` bits, and those are at most kWordBits.
  void Put(uint64_t value, int bits) {
    pending_ |= value << filled_;
    filled_ += bits;
    kernels::StoreElement(pending_, out_);
    out_ += filled_ / 8;
    pending_ >>= filled_ & ~7U;
    filled_ %= 8;
  }

  // As Put, for up to 63 bits.
  void PutWide(uint64_t value, int bits) {
    if (bits <= kWordBits) return Put(value, bits);
    Put(LowBits(value, 32), 32);
    Put(value >> 32, bits - 32);
  }

  // Writes `zeros` zero bits, and then a one.
  void PutUnary(uint64_t zeros) {
    for (; zeros >= kWordBits; zeros -= kWordBits) Put(0, kWordBits);
    Put(uint64_t{1} << zeros, static_cast<int>(zeros) + 1);
  }

  uint8_t* end() const { return out_ + (filled_ > 0 ? 1 : 0); }

 private:
  uint8_t* out_;
  uint64_t pending_ = 0;
  unsigned filled_ = 0;
};

// The caller checks `left` before it takes anything.
class BitReader {
 public:
  // It reads a copy in `scratch`, which has zeros after its end.
  BitReader(std::string_view in, std::vector<uint8_t>& scratch)
      : data_(kernels::GrowTo(scratch, in.size() + sizeof(uint64_t))), size_(8 * in.size()) {
    std::fill_n(std::copy(in.begin(), in.end(), scratch.begin()), sizeof(uint64_t), 0);
  }

  uint64_t left() const { return size_ - at_; }
  size_t bytes_taken() const { return (at_ + 7) / 8; }

  // `bits` is at most kWordBits.
  uint64_t Peek(int bits) const {
    return LowBits(kernels::LoadElement<uint64_t>(data_ + at_ / 8) >> at_ % 8, bits);
  }
  void Skip(uint64_t bits) { at_ += bits; }
  uint64_t Take(int bits) {
    const uint64_t value = Peek(bits);
    Skip(bits);
    return value;
  }
  // As Take, for up to 63 bits.
  uint64_t TakeWide(int bits) {
    if (bits <= kWordBits) return Take(bits);
    const uint64_t low = Take(32);
    return low | Take(bits - 32) << 32;
  }

 private:
  const uint8_t* data_;
  uint64_t size_;
  uint64_t at_ = 0;
};

}  // namespace weightsync::delta
