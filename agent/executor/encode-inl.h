// Highway includes this file once per target, so its guard toggles.
#if defined(WEIGHTSYNC_ENCODE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WEIGHTSYNC_ENCODE_INL_H_
#undef WEIGHTSYNC_ENCODE_INL_H_
#else
#define WEIGHTSYNC_ENCODE_INL_H_
#endif

#include <algorithm>
#include <utility>
#include <vector>

#include "agent/executor/cast-inl.h"
#include "agent/executor/codes-inl.h"
#include "agent/executor/executor.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::kernels::HWY_NAMESPACE {

// Makes the codes of an encoded task, a few rows at a time, so that they are still in L1 when they are used.
class Encoder {
 public:
  // The task outlives the calls of Take.
  void Begin(const executor::Task& task) {
    task_ = &task;
    groups_ = task.encoding->tail == 0 ? 1 : task.extent[task.axes - 2];
    row_elements_ = groups_ * task.extent[task.axes - 1];
    // Whole groups follow one another in a row of floats.
    part_elements_ =
        task.extent[task.axes - 1] == task.encoding->tail ? row_elements_ : task.extent[task.axes - 1];
    made_ = {};
    ChoosePart(0);
  }

  // `count` elements of the box, from that row-major index on. They last until the next call. They are whole
  // rows of the task, or a part of one that begins at a multiple of FloatRun::kGrain.
  std::byte* Take(int64_t position, int64_t count) {
    if (groups_ == 1 && count < row_elements_) {
      codes_ = Aligned(code_buffer_, count * task_->width);
      MakeRun(position / row_elements_, position % row_elements_, count, codes_);
      return codes_;
    }
    const int64_t first = position / row_elements_, end = (position + count - 1) / row_elements_ + 1;
    if (first < made_.first || end > made_.end) {
      // A row that two calls share is made twice, so that should be rare.
      const int64_t least = groups_ == 1 ? 1 : kGroupedRows;
      made_ = {first, std::max(end, std::min(first + least, task_->elements / row_elements_))};
      codes_ = Aligned(code_buffer_, (made_.end - first) * row_elements_ * task_->width);
      Make();
    }
    return codes_ + (position - made_.first * row_elements_) * task_->width;
  }

  // The next floats that are worth a prefetch.
  const std::byte* upcoming() const { return upcoming_; }

 private:
  // Of floats.
  struct Rows {
    int64_t first;
    int64_t end;
  };

  static constexpr int64_t kBandRows = 128;
  static constexpr int64_t kGroupedRows = 16;
  static constexpr int64_t kAheadBytes = 4096;

  // A vector that straddles two cache lines takes twice as long.
  static std::byte* Aligned(std::vector<std::byte>& buffer, int64_t bytes) {
    std::byte* const data = GrowTo(buffer, bytes + list::kAlignment);
    return data + -reinterpret_cast<uintptr_t>(data) % list::kAlignment;
  }

  void ChoosePart(int64_t part) {
    const int64_t packing = codes::PackingOf(task_->encoding->arithmetic.code);
    const int64_t first = part * task_->encoding->tail * packing;
    part_ = task_->encoding->blocks;
    part_.Narrow(part_.axes - 1, first, std::min(part_elements_ * packing, part_.columns().extent - first));
    spread_ = 0;
    gathered_ = {};
  }

  void Make() {
    for (int64_t part = 0; part * part_elements_ < row_elements_; ++part) {
      if (part_elements_ != row_elements_) ChoosePart(part);
      for (int64_t row = made_.first; row < made_.end; ++row) {
        const int64_t at = (row - made_.first) * row_elements_ + part * part_elements_;
        MakeRun(row, 0, part_elements_, codes_ + at * task_->width);
      }
    }
  }

  // Writes `elements` of a row's part, from `first` on.
  void MakeRun(int64_t row, int64_t first, int64_t elements, std::byte* out) {
    const executor::Blocks& blocks = part_;
    const executor::Blocks::Axis &across = blocks.columns(), &down = blocks.axis[blocks.axes - 2];
    const auto [address, entries] = blocks.RowAt(row);
    // NOLINTBEGIN(*-int-to-ptr)
    if (std::exchange(spread_, entries) != entries)
      Spread(across, reinterpret_cast<const std::byte*>(entries));
    const auto* floats = reinterpret_cast<const std::byte*>(address);
    // NOLINTEND(*-int-to-ptr)
    int64_t ahead = down.stride == across.extent ? kAheadBytes : down.stride * blocks.width();
    if (across.stride != 1) {
      if (row < gathered_.first || row >= gathered_.end) {
        gathered_ = {row, row + std::min(kBandRows, down.extent - row % down.extent)};
        GatherBand(blocks, floats, gathered_.end - row);
      }
      floats = band_.data() + (row - gathered_.first) * across.extent * blocks.width();
      ahead = 0;
    }
    const codes::Arithmetic& arithmetic = task_->encoding->arithmetic;
    const int64_t packing = codes::PackingOf(arithmetic.code), column = first * packing;
    const int64_t count = std::min(elements * packing, across.extent - column),
                  bytes = elements * task_->width;
    floats += column * blocks.width();
    FloatRun run{floats,
                 blocks.type,
                 blocks.dtype == list::Type::kBfloat16,
                 factors_ + (coarse_ ? column / FloatRun::kGrain : column),
                 coarse_,
                 count,
                 floats + ahead};
    upcoming_ = run.upcoming + count * blocks.width();
    Widen(run, blocks.dtype);
    auto* const unpacked = reinterpret_cast<uint8_t*>(packing > 1 ? Aligned(nibbles_, 2 * bytes) : out);
    EncodeRun(run, arithmetic, blocks.dtype, unpacked);
    if (packing == 1) return;
    std::fill(unpacked + count, unpacked + 2 * bytes, 0);
    Pack(unpacked, bytes, reinterpret_cast<uint8_t*>(out));
  }

  // `block` is a constant for the sizes that are too short to pay for a loop.
  template <typename Size>
  HWY_INLINE void SpreadWhole(const std::byte* entries, int64_t stride, Size block, int64_t count,
                              float* __restrict factors) {
    for (int64_t i = 0; i < count; ++i) {
      const auto factor = LoadElement<float>(entries, i * stride);
      for (int64_t j = 0; j < block; ++j) factors[i * block + j] = factor;
    }
  }

  // Gives each column, or each grain of them, its block's factor.
  void Spread(const executor::Blocks::Axis& axis, const std::byte* entries) {
    coarse_ = (axis.block | axis.phase | axis.extent) % FloatRun::kGrain == 0;
    const int64_t grain = coarse_ ? FloatRun::kGrain : 1;
    const int64_t block = axis.block / grain, columns = axis.extent / grain, stride = axis.table_stride;
    const int64_t head = std::min(columns, block - axis.phase / grain);
    const int64_t whole = (columns - head) / block, rest = (columns - head) % block;
    float* const factors = factors_ =
        reinterpret_cast<float*>(Aligned(factor_buffer_, columns * sizeof(float)));
    SpreadWhole(entries, stride, head, 1, factors);
    entries += stride * sizeof(float);
    if (block == 16) {
      SpreadWhole(entries, stride, std::integral_constant<int64_t, 16>(), whole, factors + head);
    } else if (block == 32) {
      SpreadWhole(entries, stride, std::integral_constant<int64_t, 32>(), whole, factors + head);
    } else {
      SpreadWhole(entries, stride, block, whole, factors + head);
    }
    if (rest > 0)
      SpreadWhole(entries + whole * stride * sizeof(float), stride, rest, 1, factors + columns - rest);
  }

  void GatherBand(const executor::Blocks& blocks, const std::byte* first, int64_t rows) {
    const executor::Task shape{.axes = 2, .extent = {rows, blocks.columns().extent}};
    const int64_t dense[] = {shape.extent[1], 1};
    const int64_t strides[] = {blocks.axis[blocks.axes - 2].stride, blocks.columns().stride};
    CopyBox(shape, blocks.width(), GrowTo(band_, rows * dense[0] * blocks.width()), dense, first, strides);
  }

  // The usual types are read where they are. Others are first rounded, and made float32.
  void Widen(FloatRun& run, list::Type dtype) {
    using list::Type;
    if ((run.type == Type::kFloat32 || run.type == Type::kBfloat16) && dtype != Type::kFloat16) return;
    const Type kept = cast::WidthOf(dtype) == 2 ? dtype : run.type;
    std::byte* const wide = Aligned(rounded_, run.count * (sizeof(float) + sizeof(uint16_t)));
    if (const CastRun narrow = FindCast(run.type, kept)) {
      narrow(wide + run.count * sizeof(float), run.floats, run.count);
      run.floats = wide + run.count * sizeof(float);
    }
    FindCast(kept, Type::kFloat32)(wide, run.floats, run.count);
    run.floats = wide;
    run.type = Type::kFloat32;
    run.narrows = false;
  }

  static void Pack(const uint8_t* __restrict nibbles, int64_t bytes, uint8_t* __restrict out) {
    for (int64_t i = 0; i < bytes; ++i) {
      const auto pair = LoadElement<uint16_t>(nibbles, i);
      out[i] = static_cast<uint8_t>(pair | pair >> 4);
    }
  }

  const executor::Task* task_ = nullptr;
  int64_t groups_ = 1;  // How many of the task's rows make a row of floats.
  int64_t row_elements_ = 1;
  // A row of floats is cut into parts, where the box has gaps in it.
  int64_t part_elements_ = 1;
  executor::Blocks part_ = {};
  const std::byte* upcoming_ = nullptr;
  Rows made_ = {};
  std::byte* codes_ = nullptr;
  uint64_t spread_ = 0;  // The row of the table that `factors_` has.
  float* factors_ = nullptr;
  bool coarse_ = false;
  Rows gathered_ = {};  // Those in `band_`, if the floats' rows have gaps.
  std::vector<std::byte> band_;
  std::vector<std::byte> code_buffer_;
  std::vector<std::byte> factor_buffer_;
  std::vector<std::byte> rounded_;
  std::vector<std::byte> nibbles_;
};

}  // namespace weightsync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
