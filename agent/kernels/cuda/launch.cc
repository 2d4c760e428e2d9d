#include "agent/kernels/cuda/launch.h"

#include <algorithm>
#include <bit>

#include "agent/kernels/cuda/fatbin.h"
#include "agent/kernels/keys.h"
#include "agent/kernels/runs.h"

namespace weightsync::cuda {
namespace {

// The driver refuses larger ones in a copy of rows.
constexpr int64_t kLargestPitch = INT32_MAX;

int64_t Parts(int64_t count, int64_t part) { return (count + part - 1) / part; }

void QueueRuns(Stream& stream, Place to, Place from, int64_t run_bytes,
               std::span<const RunCursor::Axis> axes) {
  if (axes.empty()) return stream.Copy(to, from, run_bytes);
  const RunCursor::Axis& axis = axes.back();
  if (axes.size() == 1 && (to.device == nullptr || from.device == nullptr) &&
      std::max(axis.first_stride, axis.second_stride) <= kLargestPitch) {
    return stream.CopyRows(to, axis.first_stride, from, axis.second_stride, run_bytes, axis.extent);
  }
  for (int64_t i = 0; i < axis.extent; ++i) {
    QueueRuns(stream, {to.data + i * axis.first_stride, to.device},
              {from.data + i * axis.second_stride, from.device}, run_bytes, axes.first(axes.size() - 1));
  }
}

}  // namespace

absl::Status LoadKernels(Device& device) {
  return device.Load(Fatbin(), {std::begin(kKernelNames), std::end(kKernelNames)});
}

FingerprintJob JobOf(const Keyed& keyed) {
  const auto& [view, origin, salt] = keyed;
  const size_t last = view.extent.size() - 1;
  FingerprintJob job{.axes = {{.extent = 1}}};
  int64_t slices = 1;
  for (size_t axis = 0; axis < last; ++axis) {
    job.axes[axis] = {view.extent[axis], view.strides[axis] * view.width, origin[axis],
                      AxisSeed(salt, axis, 0)};
    // The sum may be taken in any order, so the rows lie along the longest axis.
    if (job.axes[axis].extent > job.axes[0].extent) std::swap(job.axes[0], job.axes[axis]);
    slices *= view.extent[axis];
  }
  slices /= job.axes[0].extent;

  const int64_t vectors = Parts(view.extent[last] * view.width, kVectorBytes);
  const auto row_threads = std::bit_ceil(static_cast<uint32_t>(std::min<int64_t>(vectors, kThreads)));
  const int64_t column_tiles = Parts(vectors, row_threads);
  const int64_t row_tiles = Parts(job.axes[0].extent, kThreads / row_threads * kRowsPerThread);
  job.tiling = {Address(view.data),
                view.extent[last],
                origin[last],
                {AxisSeed(salt, last, 0), AxisSeed(salt, last, 1)},
                static_cast<uint32_t>(column_tiles),
                static_cast<uint32_t>(row_tiles),
                static_cast<uint32_t>(column_tiles * row_tiles * slices),
                view.width,
                std::countr_zero(row_threads),
                static_cast<int32_t>(last)};
  return job;
}

Walk WalkOf(const ConstView& first, const ConstView& second) {
  const RunCursor runs(first, second);
  Walk walk{Address(first.data), Address(second.data), runs.length() * first.width};
  walk.run_vectors = Parts(walk.run_bytes, kVectorBytes);
  walk.vectors = walk.run_vectors * (first.elements() / runs.length());
  for (const RunCursor::Axis& axis : runs.axes())
    walk.axis[walk.axes++] = {axis.extent, axis.first_stride, axis.second_stride};
  return walk;
}

void QueueFingerprints(Stream& stream, std::span<const FingerprintJob> jobs, std::byte* table,
                       std::byte* sums) {
  uint32_t tiles = 0;
  for (const FingerprintJob& job : jobs) tiles = std::max(tiles, job.tiling.tiles);
  const std::span<const std::byte> bytes = std::as_bytes(jobs);
  stream.Copy({table, &stream.device()}, {bytes.data()}, std::ssize(bytes));
  stream.Zero(sums, std::ssize(jobs) * int64_t{sizeof(uint64_t)});
  const FingerprintArguments arguments{Address(table), Address(sums)};
  stream.Launch(kFingerprint, {tiles, std::ssize(jobs)}, kThreads, &arguments);
}

void QueueCopy(Stream& stream, const View& to, const ConstView& from) {
  const RunCursor runs(to.AsConst(), from);
  if (to.device != from.device || runs.axes().empty())
    return QueueRuns(stream, {to.data, to.device}, {from.data, from.device}, runs.length() * to.width,
                     runs.axes());
  const Walk walk = WalkOf(to.AsConst(), from);
  stream.Launch(kCopy, {TilesOf(walk)}, kThreads, &walk);
}

}  // namespace weightsync::cuda
