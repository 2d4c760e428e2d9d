#pragma once

#include "agent/device/device.h"
#include "agent/kernels/cuda/arguments.h"
#include "agent/kernels/kernels.h"

// Turns views into the kernels' arguments, and queues them. Nothing here waits.
namespace weightsync::cuda {

// Gives the device the compiled kernels.
absl::Status LoadKernels(Device& device);

inline uint64_t Address(const std::byte* data) { return reinterpret_cast<uint64_t>(data); }

FingerprintJob JobOf(const Keyed& keyed);
Walk WalkOf(const ConstView& first, const ConstView& second);
inline int64_t TilesOf(const Walk& walk) { return (walk.vectors + kTileVectors - 1) / kTileVectors; }

// `jobs` is on the host, and stays there until the stream is idle. `table` and `sums` are room on the device.
void QueueFingerprints(Stream& stream, std::span<const FingerprintJob> jobs, std::byte* table,
                       std::byte* sums);
// One of the views is on the stream's device.
void QueueCopy(Stream& stream, const View& to, const ConstView& from);

}  // namespace weightsync::cuda
