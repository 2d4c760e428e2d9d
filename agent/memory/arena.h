#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "agent/device/device.h"
#include "agent/memory/ledger.h"
#include "common/descriptor.h"

namespace weightsync::memory {

// Lower numbers name the windows in a rank's lists.
inline constexpr uint32_t kFirstArenaNumber = 2;

// Bytes in an arena. The arena is unmapped, and its grant returned, when the last of them is dropped.
using Bytes = std::shared_ptr<std::byte>;

inline constexpr int64_t kAlignment = 64;

constexpr int64_t RoundUp(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

// What a rank may do with an arena. A private one is quicker to make.
enum class Sharing { kPrivate, kReadOnly, kWritable };

// An arena that ranks can map: a sealed memfd.
struct SharedArena {
  uint32_t number;  // In lists.
  Descriptor file;  // It is open for writing only if the arena is `writable`.
  bool writable;
  std::byte* data;
  int64_t bytes;
  Grant grant;
};

// A mapping of its own. Freeing it returns the pages at once, even those that a rank still maps.
absl::StatusOr<Bytes> MapArena(const Account& account, Tag tag, const std::string& owner, int64_t bytes,
                               Sharing sharing = Sharing::kPrivate);

// Null unless `owner` is some Bytes of a shared arena. The result lasts as long as they do.
const SharedArena* SharedArenaOf(const std::shared_ptr<const void>& owner);

// What a device knows of an arena. It is dropped before the arena is unmapped, on whichever thread does that.
using Registration = absl::StatusOr<std::shared_ptr<const void>>;
// The registration under `key` of the whole arena that `bytes` lie in. Only the first call for an arena and a
// key runs `make`. Null if they lie in no arena.
Registration RegisterArena(const Bytes& bytes, uint64_t key,
                           absl::FunctionRef<Registration(std::span<std::byte> arena)> make);
// Registers it with the CUDA driver, under the key zero.
absl::Status PinArena(const Bytes& bytes, device::Device& device);

// Cuts aligned allocations from arenas, one after another. Not thread-safe.
class Carver {
 public:
  Carver(Account account, Tag tag, std::string owner, Sharing sharing = Sharing::kPrivate)
      : account_(std::move(account)), tag_(tag), owner_(std::move(owner)), sharing_(sharing) {}

  // `arena_bytes` is the size of the next arena, should this allocation need one.
  absl::StatusOr<Bytes> Allocate(int64_t bytes, int64_t arena_bytes);
  // For a total that is not known. The arenas grow with it, so that little is granted and not used, and large
  // ones get huge pages. They stay small beside the sync's limit, and shrink to fit the last of the room.
  absl::StatusOr<Bytes> Allocate(int64_t bytes);
  // Whether that would succeed. A refusal counts as memory pressure, and asking does not.
  bool HasRoom(int64_t bytes) const;
  // Whether it would need no new arena.
  bool Fits(int64_t bytes) const { return used_ + RoundUp(bytes, kAlignment) <= size_; }
  // Lets go of the present arena, which its last allocation then frees, and starts small again.
  void Retire() {
    arena_ = nullptr;
    used_ = size_ = mapped_ = 0;
  }
  // The size of all the arenas that it has taken.
  int64_t mapped() const { return mapped_; }

 private:
  Account account_;
  Tag tag_;
  std::string owner_;
  Sharing sharing_;
  Bytes arena_;
  int64_t used_ = 0;
  int64_t size_ = 0;
  int64_t mapped_ = 0;
};

// An allocation of each size, or a BudgetError that gives their sum.
absl::StatusOr<std::vector<Bytes>> AllocateAll(const Account& account, Tag tag, const std::string& owner,
                                               const std::vector<int64_t>& sizes,
                                               Sharing sharing = Sharing::kPrivate);

}  // namespace weightsync::memory

namespace weightsync {
using memory::Bytes;
}  // namespace weightsync
