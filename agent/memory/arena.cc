#include "agent/memory/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <mutex>

#include "common/status.h"
#include "common/text.h"

namespace weightsync {
namespace {

// The deleter of an arena, which all its Bytes share.
struct Mapping {
  struct Pinning {
    std::once_flag once;
    absl::StatusOr<std::shared_ptr<const void>> pin;
  };

  // A range that stayed registered would be refused when the same address is mapped and pinned again.
  void operator()(std::byte*) {
    pinning.reset();
    munmap(data, bytes);
    grant.reset();
  }

  std::byte* data;
  int64_t bytes;
  Grant grant;
  std::shared_ptr<Pinning> pinning = std::make_shared<Pinning>();
};

}  // namespace

absl::StatusOr<Bytes> MapArena(const Account& account, Tag tag, const std::string& owner, int64_t bytes) {
  bytes = RoundUp(bytes, sysconf(_SC_PAGESIZE));
  absl::StatusOr<Grant> grant = account.Acquire(tag, owner, bytes);
  if (!grant.ok()) return grant.status();
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    return BudgetError("the system refused ", HumanBytes(bytes), " for ", owner, ": ", ErrnoText(errno), ".");
  }
  // Advice only. Huge pages make the first touch several times faster.
  madvise(data, bytes, MADV_HUGEPAGE);
  madvise(data, bytes, MADV_DONTDUMP);
  auto* const start = static_cast<std::byte*>(data);
  return Bytes(start, Mapping{start, bytes, *std::move(grant)});
}

absl::Status PinArena(const Bytes& bytes, Device& device) {
  const Mapping* mapping = std::get_deleter<Mapping>(bytes);
  if (mapping == nullptr) return absl::OkStatus();
  Mapping::Pinning& pinning = *mapping->pinning;
  std::call_once(pinning.once, [&] { pinning.pin = device.Pin(mapping->data, mapping->bytes); });
  return pinning.pin.status();
}

absl::StatusOr<Bytes> Carver::Allocate(int64_t bytes, int64_t arena_bytes) {
  bytes = RoundUp(bytes, kAlignment);
  if (used_ + bytes > size_) {
    const int64_t size = std::max(bytes, arena_bytes);
    absl::StatusOr<Bytes> arena = MapArena(account_, tag_, owner_, size);
    if (!arena.ok()) return arena.status();
    arena_ = *std::move(arena);
    size_ = size;
    mapped_ += RoundUp(size, sysconf(_SC_PAGESIZE));
    used_ = 0;
  }
  used_ += bytes;
  return Bytes(arena_, arena_.get() + used_ - bytes);
}

absl::StatusOr<std::vector<Bytes>> AllocateAll(const Account& account, Tag tag, const std::string& owner,
                                               const std::vector<int64_t>& sizes) {
  // An arena lives as long as any of its allocations, so a smaller one strands less when a plan changes.
  constexpr int64_t kArenaBytes = 64 << 20;
  int64_t total = 0;
  for (int64_t size : sizes) total += RoundUp(size, kAlignment);
  if (total > 0) RETURN_IF_ERROR(account.Acquire(tag, owner, total).status());

  Carver carver(account, tag, owner);
  std::vector<Bytes> granted;
  for (int64_t size : sizes) {
    absl::StatusOr<Bytes> bytes = carver.Allocate(size, std::min(total, kArenaBytes));
    if (!bytes.ok()) return bytes.status();
    granted.push_back(*std::move(bytes));
    total -= RoundUp(size, kAlignment);
  }
  return granted;
}

}  // namespace weightsync
