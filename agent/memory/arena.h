#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "agent/device/device.h"
#include "agent/memory/ledger.h"

namespace weightsync {

// Bytes in an arena. The arena is unmapped, and its grant returned, when the last of them is dropped.
using Bytes = std::shared_ptr<std::byte>;

inline constexpr int64_t kAlignment = 64;

constexpr int64_t RoundUp(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

// A mapping of its own, so that freeing it gives the pages back to the operating system at once.
absl::StatusOr<Bytes> MapArena(const Account& account, Tag tag, const std::string& owner, int64_t bytes);

// Pins the whole arena that `bytes` lie in, until it is unmapped. Only the first call for an arena tries.
absl::Status PinArena(const Bytes& bytes, Device& device);

// Cuts aligned allocations from arenas, one after another. Not thread-safe.
class Carver {
 public:
  Carver(Account account, Tag tag, std::string owner)
      : account_(std::move(account)), tag_(tag), owner_(std::move(owner)) {}

  // `arena_bytes` is the size of the next arena, should this allocation need one.
  absl::StatusOr<Bytes> Allocate(int64_t bytes, int64_t arena_bytes);
  // The size of all the arenas that it has taken.
  int64_t mapped() const { return mapped_; }

 private:
  Account account_;
  Tag tag_;
  std::string owner_;
  Bytes arena_;
  int64_t used_ = 0;
  int64_t size_ = 0;
  int64_t mapped_ = 0;
};

// An allocation of each size, or a BudgetError that gives their sum.
absl::StatusOr<std::vector<Bytes>> AllocateAll(const Account& account, Tag tag, const std::string& owner,
                                               const std::vector<int64_t>& sizes);

}  // namespace weightsync
