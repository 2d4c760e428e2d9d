#include "agent/transport/buffer_pool.h"

#include <algorithm>

#include "common/status.h"

namespace weightsync::transport {

// A spare buffer only saves a copy, so it leaves this much for caches that save more.
constexpr int64_t kLeastHeadroom = 16 * kBufferBytes;

Bytes BufferPool::TakeFree() {
  absl::MutexLock lock(&mutex_);
  // The first that is free, so that a few go round and stay in the CPU's cache.
  const auto free = std::ranges::find(buffers_, 1, &Buffer::holders);
  if (free == buffers_.end()) return nullptr;
  free->age = 0;
  return free->bytes;
}

absl::StatusOr<Bytes> BufferPool::Map(Need need, int64_t bytes) {
  ASSIGN_OR_RETURN(Bytes buffer, memory::MapArena(account_.For(need), Tag::kTransport, owner_,
                                                  std::max(bytes, kBufferBytes), sharing_));
  absl::MutexLock lock(&mutex_);
  if (bytes <= kBufferBytes) buffers_.push_back({buffer});
  return buffer;
}

Bytes BufferPool::TakeSpare(int64_t bytes) {
  if (bytes > kBufferBytes) return nullptr;
  if (Bytes free = TakeFree()) return free;
  if (account_.For(Need::kCache).Headroom() < kLeastHeadroom) return nullptr;
  return Map(Need::kCache, bytes).value_or(nullptr);
}

absl::StatusOr<Bytes> BufferPool::Take(int64_t bytes) {
  if (Bytes spare = TakeSpare(bytes)) return spare;
  return Map(Need::kRequired, bytes);
}

void BufferPool::Discard(const Bytes& buffer) {
  absl::MutexLock lock(&mutex_);
  std::erase_if(buffers_, [&](const Buffer& each) { return each.bytes == buffer; });
}

void BufferPool::Age() {
  constexpr int kOldest = 2;
  std::vector<Bytes> dropped;
  absl::MutexLock lock(&mutex_);
  for (Buffer& each : buffers_) {
    if (++each.age > kOldest) dropped.push_back(std::move(each.bytes));
  }
  std::erase_if(buffers_, [](const Buffer& each) { return each.bytes == nullptr; });
}

void BufferPool::Clear() {
  std::vector<Buffer> dropped;
  absl::MutexLock lock(&mutex_);
  dropped.swap(buffers_);
}

int64_t BufferPool::EvictableBytes(Need) const {
  absl::MutexLock lock(&mutex_);
  return std::ssize(buffers_) * kBufferBytes;
}

bool BufferPool::Evict(Need) {
  Bytes dropped;
  absl::MutexLock lock(&mutex_);
  if (buffers_.empty()) return false;
  const auto least_used = std::ranges::min_element(buffers_, {}, &Buffer::holders);
  dropped = std::move(least_used->bytes);
  buffers_.erase(least_used);
  return true;
}

}  // namespace weightsync::transport
