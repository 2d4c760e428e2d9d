#include "agent/memory/arena.h"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <bitset>
#include <fstream>
#include <map>

#include "common/status.h"
#include "common/text.h"

namespace weightsync::memory {
namespace {

// The deleter of an arena, which all its Bytes share.
struct Mapping {
  struct Registrations {
    absl::Mutex mutex;
    std::map<uint64_t, Registration> by_key ABSL_GUARDED_BY(mutex);
  };

  // A range that stayed registered would be refused when the same address is mapped and pinned again.
  void operator()(std::byte*) {
    registrations.reset();
    // A rank that still maps it must not keep pages that the ledger no longer counts.
    if (shared != nullptr) madvise(data, bytes, MADV_REMOVE);
    munmap(data, bytes);
    shared.reset();
    grant.reset();
  }

  std::byte* data;
  int64_t bytes;
  Grant grant;
  std::shared_ptr<const SharedArena> shared;
  std::shared_ptr<Registrations> registrations = std::make_shared<Registrations>();
};

uint32_t NextArenaNumber() {
  static std::atomic<uint64_t> made = 0;
  return kFirstArenaNumber + made++ % (UINT32_MAX - kFirstArenaNumber);
}

// The seals stop a rank from shrinking the file, which would kill the agent with SIGBUS.
Descriptor CreateSealedFile(Tag tag, int64_t bytes) {
  Descriptor file(
      memfd_create(absl::StrCat("weightsync-", ToString(tag)).c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const bool sealed = file.valid() && ftruncate(file.get(), bytes) == 0 && fchmod(file.get(), S_IRUSR) == 0 &&
                      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0;
  return sealed ? std::move(file) : Descriptor(-1);
}

int64_t HugePageBytes() {
  static const int64_t bytes = [] {
    int64_t read = 0;
    std::ifstream("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") >> read;
    return std::max<int64_t>(read, sysconf(_SC_PAGESIZE));
  }();
  return bytes;
}

// At an address that huge pages can have. Fails as mmap does.
void* MapFile(int file, int64_t bytes) {
  const int64_t slack = HugePageBytes();
  if (bytes < slack) return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  void* const room =
      mmap(nullptr, bytes + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) return room;
  const auto address = reinterpret_cast<intptr_t>(room);
  const int64_t skipped = RoundUp(address, slack) - address;
  std::byte* const start = static_cast<std::byte*>(room) + skipped;
  munmap(room, skipped);
  munmap(start + bytes, slack - skipped);
  void* const data = mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
  if (data == MAP_FAILED) munmap(start, bytes);
  return data;
}

// Most systems give shared memory no huge pages by themselves, and patching a store misses the TLB in every
// small one. This is advice, which Linux takes from 6.1 on, for ranges that have a page already.
void CollapseToHugePages(std::byte* data, int64_t bytes) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE
  const int64_t huge = HugePageBytes();
  for (int64_t at = 0; at + huge <= bytes; at += huge) {
    data[at] = std::byte{0};
    if (madvise(data + at, huge, kCollapse) != 0) return;
  }
}

// Advice only, which a container's system-call filter may refuse.
void PreferNode(void* data, int64_t bytes, uint32_t numa_node) {
  std::bitset<1024> nodes;
  if (numa_node >= nodes.size()) return;
  nodes[numa_node] = true;
  syscall(SYS_mbind, data, bytes, MPOL_PREFERRED, &nodes, nodes.size() + 1, 0);
}

int64_t HeadroomFor(const Account& account, Tag tag) {
  return account.ledger.Headroom(account.sync, tag, account.need);
}

}  // namespace

absl::StatusOr<Bytes> MapArena(const Account& account, Tag tag, const std::string& owner, int64_t bytes,
                               Sharing sharing) {
  bytes = RoundUp(bytes, sysconf(_SC_PAGESIZE));
  ASSIGN_OR_RETURN(Grant grant, account.Acquire(tag, owner, bytes));
  const auto refused = [&] {
    return BudgetError("the system refused ", HumanBytes(bytes), " for ", owner, ": ", ErrnoText(errno), ".");
  };
  const bool shared = sharing != Sharing::kPrivate;
  Descriptor file = shared ? CreateSealedFile(tag, bytes) : Descriptor(-1);
  if (shared && !file.valid()) return refused();
  void* data = shared ? MapFile(file.get(), bytes)
                      : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return refused();
  // Advice only. Huge pages make the first touch several times faster.
  madvise(data, bytes, MADV_HUGEPAGE);
  madvise(data, bytes, MADV_DONTDUMP);
  if (account.numa_node) PreferNode(data, bytes, *account.numa_node);
  auto* const start = static_cast<std::byte*>(data);
  Bytes arena(start, Mapping{start, bytes, grant});
  // One call takes small pages much faster than a fault for each.
  if (!shared && bytes < HugePageBytes()) madvise(data, bytes, MADV_POPULATE_WRITE);
  if (!shared) return arena;

  // The agent takes the pages first, so that its cgroup pays for them and not a rank's.
  const bool writable = sharing == Sharing::kWritable;
  CollapseToHugePages(start, bytes);
  if (fallocate(file.get(), 0, 0, bytes) != 0) return refused();
  Descriptor given =
      writable ? std::move(file)
               : Descriptor(open(absl::StrCat("/proc/self/fd/", file.get()).c_str(), O_RDONLY | O_CLOEXEC));
  if (!given.valid()) return refused();
  std::get_deleter<Mapping>(arena)->shared = std::make_shared<SharedArena>(
      SharedArena{NextArenaNumber(), std::move(given), writable, start, bytes, std::move(grant)});
  return arena;
}

const SharedArena* SharedArenaOf(const std::shared_ptr<const void>& owner) {
  const Mapping* mapping = std::get_deleter<Mapping>(owner);
  return mapping == nullptr ? nullptr : mapping->shared.get();
}

Registration RegisterArena(const Bytes& bytes, uint64_t key,
                           absl::FunctionRef<Registration(std::span<std::byte>)> make) {
  const Mapping* mapping = std::get_deleter<Mapping>(bytes);
  if (mapping == nullptr) return std::shared_ptr<const void>();
  Mapping::Registrations& made = *mapping->registrations;
  absl::MutexLock lock(&made.mutex);
  const auto [entry, added] = made.by_key.try_emplace(key);
  if (added) entry->second = make({mapping->data, static_cast<size_t>(mapping->bytes)});
  return entry->second;
}

absl::Status PinArena(const Bytes& bytes, device::Device& device) {
  const auto pin = [&](std::span<std::byte> arena) { return device.Pin(arena.data(), std::ssize(arena)); };
  return RegisterArena(bytes, 0, pin).status();
}

absl::StatusOr<Bytes> Carver::Allocate(int64_t bytes, int64_t arena_bytes) {
  bytes = RoundUp(bytes, kAlignment);
  if (!Fits(bytes)) {
    const int64_t size = std::max(bytes, arena_bytes);
    ASSIGN_OR_RETURN(Bytes arena, MapArena(account_, tag_, owner_, size, sharing_));
    arena_ = std::move(arena);
    size_ = size;
    mapped_ += RoundUp(size, sysconf(_SC_PAGESIZE));
    used_ = 0;
  }
  used_ += bytes;
  return Bytes(arena_, arena_.get() + used_ - bytes);
}

absl::StatusOr<Bytes> Carver::Allocate(int64_t bytes) {
  constexpr int64_t kLeastArena = 64 << 10;
  constexpr int64_t kLargestArena = 16 << 20;
  constexpr int64_t kLeastCount = 8;
  if (Fits(bytes)) return Allocate(bytes, 0);
  const int64_t arena = std::clamp(std::min(mapped_ / 16, account_.ledger.Limit(account_.sync) / 32),
                                   kLeastArena, kLargestArena);
  // A whole number of allocations like this one, so that a run of them strands nothing.
  const int64_t count =
      std::min(arena, HeadroomFor(account_, tag_) / 2) / RoundUp(std::max<int64_t>(bytes, 1), kAlignment);
  // Large ones of mixed sizes would strand much of an arena that holds only a few.
  return Allocate(bytes,
                  bytes >= kLeastArena && count < kLeastCount ? 0 : count * RoundUp(bytes, kAlignment));
}

bool Carver::HasRoom(int64_t bytes) const {
  return Fits(bytes) || RoundUp(bytes, sysconf(_SC_PAGESIZE)) <= HeadroomFor(account_, tag_);
}

absl::StatusOr<std::vector<Bytes>> AllocateAll(const Account& account, Tag tag, const std::string& owner,
                                               const std::vector<int64_t>& sizes, Sharing sharing) {
  // An arena lives as long as any of its allocations, so a smaller one strands less when a plan changes.
  constexpr int64_t kArenaBytes = 64 << 20;
  // But each shared one takes a descriptor.
  constexpr int64_t kMostSharedArenas = 256;
  int64_t total = 0;
  for (int64_t size : sizes) total += RoundUp(size, kAlignment);
  if (total > 0) RETURN_IF_ERROR(account.Acquire(tag, owner, total).status());

  const int64_t arena_bytes =
      std::max(kArenaBytes, sharing == Sharing::kPrivate ? 0 : total / kMostSharedArenas);
  Carver carver(account, tag, owner, sharing);
  std::vector<Bytes> granted;
  for (int64_t size : sizes) {
    ASSIGN_OR_RETURN(Bytes bytes, carver.Allocate(size, std::min(total, arena_bytes)));
    granted.push_back(std::move(bytes));
    total -= RoundUp(size, kAlignment);
  }
  return granted;
}

}  // namespace weightsync::memory
