#include "agent/kernels/cuda/device_kernels.h"

#include <algorithm>

#include "agent/kernels/cuda/lanes.h"
#include "agent/kernels/elements.h"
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

  // A view on the host streams through the device: the next chunk arrives while the kernels work on the last.
  int64_t Diff(const ConstView& now, const ConstView& base, int64_t limit, Changes& changes) const override {
    if (now.device == nullptr && base.device == nullptr) return cpu_.Diff(now, base, limit, changes);
    const std::shared_ptr<Lane> lane = lanes_.Take();
    const std::vector<Box> chunks =
        Cut(Box::Whole(now.extent), std::min(kChunkElements, kChunkBytes / now.width));
    const auto stage = [&](size_t chunk) {
      std::byte* const room = lane->staged[chunk % 2];
      return WalkOf(Resident(now.Sub(chunks[chunk]), room, *lane),
                    Resident(base.Sub(chunks[chunk]), room, *lane));
    };
    changes.width = now.width;
    int64_t count = 0;
    Walk walk = stage(0);
    for (size_t chunk = 0; chunk < chunks.size(); ++chunk) {
      lane->compute->After(*lane->upload);
      QueueDiff(*lane->compute,
                {walk, TilesOf(walk), Address(lane->masks), Address(lane->counts), Address(lane->total),
                 limit - count, FlatIndex(chunks[chunk].offset, now.extent), Address(lane->positions),
                 Address(lane->differences)});
      lane->compute->Copy({BytesOf(&lane->board->total)}, {lane->total, &device_}, sizeof(int64_t));
      if (chunk + 1 < chunks.size()) walk = stage(chunk + 1);
      if (!lane->compute->Finish().ok()) break;
      const int64_t found = lane->board->total;
      if (found > 0 && count + found <= limit) Download(*lane, count, found, changes);
      count += found;
    }
    changes.count = lane->upload->Finish().ok() ? count : 0;
    return changes.count;
  }

  bool Equal(const ConstView& first, const ConstView& second) const override {
    if (first.device == nullptr && second.device == nullptr) return cpu_.Equal(first, second);
    Changes unlisted;
    return Diff(first, second, 0, unlisted) == 0;
  }

  void Patch(const View& view, const Changes& changes, Direction direction) const override {
    if (view.device == nullptr) return cpu_.Patch(view, changes, direction);
    const std::shared_ptr<Lane> lane = lanes_.Take();
    Stream& stream = *lane->compute;
    const int64_t most = std::min(kChunkElements, kChunkBytes / view.width);
    for (int64_t first = 0; first < changes.count; first += most) {
      const PatchArguments arguments{WalkOf(view.AsConst(), view.AsConst()),
                                     std::min(most, changes.count - first),
                                     Address(lane->positions),
                                     Address(lane->differences),
                                     direction == Direction::kSet ? 0 : ~uint64_t{0},
                                     direction == Direction::kBackward ? ~uint64_t{0} : 1};
      stream.Copy({lane->positions, &device_},
                  {reinterpret_cast<const std::byte*>(&changes.positions[first])},
                  arguments.count * sizeof(uint32_t));
      stream.Copy({lane->differences, &device_}, {&changes.differences[first * view.width]},
                  arguments.count * view.width);
      stream.Launch(kPatch, {(arguments.count + kThreads - 1) / kThreads}, kThreads, &arguments);
    }
    stream.Finish().IgnoreError();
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
  ConstView Resident(const ConstView& view, std::byte* room, Lane& lane) const {
    if (view.device != nullptr) return view;
    const auto staged = View::Dense(room, view.width, view.extent, &device_);
    QueueCopy(*lane.upload, staged, view);
    return staged.AsConst();
  }

  void Download(Lane& lane, int64_t before, int64_t found, Changes& changes) const {
    uint32_t* const positions = GrowTo(changes.positions, before + found) + before;
    std::byte* const differences =
        GrowTo(changes.differences, (before + found) * changes.width) + before * changes.width;
    lane.compute->Copy({BytesOf(positions)}, {lane.positions, &device_}, found * sizeof(uint32_t));
    lane.compute->Copy({differences}, {lane.differences, &device_}, found * changes.width);
    lane.compute->Finish().IgnoreError();
  }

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
