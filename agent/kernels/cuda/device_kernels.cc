#include "agent/kernels/cuda/device_kernels.h"

#include <algorithm>

#include "agent/kernels/cuda/lanes.h"
#include "common/status.h"

namespace weightsync::cuda {
namespace {

template <typename T>
std::byte* BytesOf(T* data) {
  return reinterpret_cast<std::byte*>(data);
}

class DeviceKernels final : public Kernels {
 public:
  DeviceKernels(Device& device, std::unique_ptr<Lane> lane)
      : device_(device), lanes_(device, std::move(lane)) {}

  std::string name() const override { return "CUDA"; }
  absl::Status status() const override { return device_.status(); }

  uint64_t Fingerprint(const ConstView& view, const Dims& origin, uint64_t salt) const override {
    const Keyed keyed[] = {{view, origin, salt}};
    return FingerprintAll(keyed).front();
  }

  std::vector<uint64_t> FingerprintAll(std::span<const Keyed> all) const override {
    std::vector<uint64_t> fingerprints(all.size());
    std::vector<size_t> resident;
    for (size_t i = 0; i < all.size(); ++i) {
      if (all[i].view.device != nullptr) {
        resident.push_back(i);
      } else {
        fingerprints[i] = cpu_.Fingerprint(all[i].view, all[i].origin, all[i].salt);
      }
    }
    for (size_t first = 0; first < resident.size(); first += kMostJobs) {
      const size_t count = std::min<size_t>(kMostJobs, resident.size() - first);
      const std::shared_ptr<Lane> lane = lanes_.Take();
      Lane::Board& board = *lane->board;
      for (size_t i = 0; i < count; ++i) board.jobs[i] = JobOf(all[resident[first + i]]);
      QueueFingerprints(*lane->compute, {board.jobs, count}, lane->jobs, lane->sums);
      lane->compute->Copy({BytesOf(board.sums)}, {lane->sums, &device_}, count * sizeof(uint64_t));
      if (!lane->compute->Finish().ok()) break;
      for (size_t i = 0; i < count; ++i) fingerprints[resident[first + i]] = board.sums[i];
    }
    return fingerprints;
  }

  void Copy(const View& to, const ConstView& from) const override {
    const Move move[] = {{to, from}};
    CopyAll(move);
  }

  void CopyAll(std::span<const Move> all) const override {
    std::shared_ptr<Lane> lane;
    for (const auto& [to, from] : all) {
      if (to.device == nullptr && from.device == nullptr) {
        cpu_.Copy(to, from);
        continue;
      }
      if (lane == nullptr) lane = lanes_.Take();
      QueueCopy(*lane->compute, to, from);
    }
    if (lane != nullptr) lane->compute->Finish().IgnoreError();
  }

 private:
  const Kernels& cpu_ = CpuKernels();
  Device& device_;
  mutable Lanes lanes_;
};

}  // namespace
}  // namespace weightsync::cuda

namespace weightsync {

absl::StatusOr<std::unique_ptr<Kernels>> CreateDeviceKernels(Device& device) {
  RETURN_IF_ERROR(cuda::LoadKernels(device));
  absl::StatusOr<std::unique_ptr<cuda::Lane>> lane = cuda::Lane::Create(device);
  if (!lane.ok()) return lane.status();
  return std::make_unique<cuda::DeviceKernels>(device, *std::move(lane));
}

}  // namespace weightsync
