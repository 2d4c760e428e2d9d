#include "agent/kernels/cuda/lanes.h"

#include "common/clock.h"

namespace weightsync::cuda {
namespace {

// Enough to keep the bus busy while each in turn waits for its results.
constexpr int kMostLanes = 4;
constexpr int64_t kLimitPerLane = 32 << 20;

}  // namespace

absl::StatusOr<std::unique_ptr<Lane>> Lane::Create(Device& device) {
  auto lane = std::make_unique<Lane>();
  absl::StatusOr<std::shared_ptr<DeviceMemory>> memory =
      device.Allocate(DeviceTag::kScratch, sizeof(Board::jobs) + sizeof(Board::sums));
  if (!memory.ok()) return memory.status();
  lane->memory = *std::move(memory);
  lane->jobs = lane->memory->data();
  lane->sums = lane->jobs + sizeof(Board::jobs);
  absl::StatusOr<std::unique_ptr<Stream>> stream = device.NewStream();
  if (!stream.ok()) return stream.status();
  lane->compute = *std::move(stream);
  lane->pin = device.Pin(reinterpret_cast<std::byte*>(lane->board.get()), sizeof(Board)).value_or(nullptr);
  return lane;
}

std::shared_ptr<Lane> Lanes::Take() {
  absl::MutexLock lock(&mutex_);
  if (free_.empty() && tried_ < std::min<int64_t>(kMostLanes, device_.limit() / kLimitPerLane)) {
    ++tried_;
    // The driver may wait for an NCCL kernel, and the other lanes must go on meanwhile.
    mutex_.Unlock();
    absl::StatusOr<std::unique_ptr<Lane>> lane = Lane::Create(device_);
    mutex_.Lock();
    if (lane.ok()) free_.push_back(*std::move(lane));
  }
  Await(mutex_, [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !free_.empty(); });
  Lane* const lane = free_.back().release();
  free_.pop_back();
  return {lane, [this](Lane* used) {
            absl::MutexLock release(&mutex_);
            free_.emplace_back(used);
          }};
}

}  // namespace weightsync::cuda
