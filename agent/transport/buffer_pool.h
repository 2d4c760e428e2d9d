#pragma once

#include <string>
#include <vector>

#include "agent/memory/arena.h"

namespace weightsync::transport {

// Two blocks with their headers. Larger batches fall out of cache on their way, and smaller ones cost more
// calls.
inline constexpr int64_t kBufferBytes = (2 << 20) + (32 << 10);

// The buffers that one sync's batches leave from, or arrive in. Each is an arena that ranks can map, and that
// lasts, so a rank maps it and a network card registers it only once. A buffer is free again once nothing
// else holds it. Thread-safe.
class BufferPool final : public memory::Evictable {
 public:
  BufferPool(const Account& account, std::string owner, memory::Sharing sharing)
      : account_(account),
        owner_(std::move(owner)),
        sharing_(sharing),
        offer_(account.ledger.Offer(account.sync, *this)) {}

  // Null unless one is free, or the ledger has room to spare.
  Bytes TakeSpare(int64_t bytes);
  // For a batch that cannot do without. One of more than kBufferBytes is not kept.
  absl::StatusOr<Bytes> Take(int64_t bytes);
  // The buffer is never given out again, as something that does not hold it may yet write there.
  void Discard(const Bytes& buffer);
  // A version has been committed. Frees the buffers that the two before it did not need.
  void Age();
  // Those that are in use go once they are dropped.
  void Clear();

  int64_t EvictableBytes(Need) const override;
  bool Evict(Need) override;

 private:
  struct Buffer {
    int64_t holders() const { return bytes.use_count(); }

    Bytes bytes;
    int age = 0;  // In versions since it was taken.
  };

  Bytes TakeFree();
  absl::StatusOr<Bytes> Map(Need need, int64_t bytes);

  const Account account_;
  const std::string owner_;
  const memory::Sharing sharing_;
  mutable absl::Mutex mutex_;
  std::vector<Buffer> buffers_ ABSL_GUARDED_BY(mutex_);
  const std::shared_ptr<const void> offer_;  // Last, so that it is withdrawn first.
};

// Heap memory, for a batch that is small or that the pool has no room for. Its contents are unknown.
inline Bytes HeapBuffer(int64_t bytes) {
  constexpr std::align_val_t kAligned{memory::kAlignment};
  return {static_cast<std::byte*>(::operator new(bytes, kAligned)),
          [](std::byte* data) { ::operator delete(data, kAligned); }};
}

}  // namespace weightsync::transport
