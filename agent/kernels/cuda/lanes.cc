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
  // In a view of very short rows, each element is a vector.
  const std::pair<std::byte**, int64_t> parts[] = {
      {&lane->staged[0], kChunkBytes},
      {&lane->staged[1], kChunkBytes},
      {&lane->differences, kChunkBytes},
      {&lane->positions, kChunkElements * sizeof(uint32_t)},
      {&lane->masks, kChunkElements * sizeof(uint16_t)},
      {&lane->counts, kChunkElements / kTileVectors * sizeof(uint32_t)},
      {&lane->jobs, sizeof(Board::jobs)},
      {&lane->sums, sizeof(Board::sums)},
      {&lane->total, sizeof(Board::total)}};
  int64_t bytes = 0;
  for (const auto& [start, size] : parts) bytes += size;
  absl::StatusOr<std::shared_ptr<DeviceMemory>> memory = device.Allocate(DeviceTag::kScratch, bytes);
  if (!memory.ok()) return memory.status();
  lane->memory = *std::move(memory);
  std::byte* next = lane->memory->data();
  for (const auto& [start, size] : parts) *start = std::exchange(next, next + size);

  for (std::unique_ptr<Stream>* stream : {&lane->compute, &lane->upload}) {
    absl::StatusOr<std::unique_ptr<Stream>> made = device.NewStream();
    if (!made.ok()) return made.status();
    *stream = *std::move(made);
  }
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
