#include "agent/store/store.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "common/status.h"

namespace weightsync::store {
namespace {

constexpr char kSnapshotOwner[] = "the trainer's snapshot";
constexpr char kBufferOwner[] = "the undelivered version";
constexpr char kFrozenOwner[] = "the frozen base";
constexpr char kKeptOwner[] = "a version that replicas may still read";

// A kept copy serves the versions after those of the copy before it.
bool ServesAny(const std::vector<uint64_t>& versions, uint64_t after, uint64_t through) {
  return std::ranges::any_of(versions,
                             [&](uint64_t version) { return after < version && version <= through; });
}

// Adds one rank's blocks. Those that are in `old` too keep their copies.
absl::Status AddBlocks(uint64_t member, const pb::SourcePlan& plan, const BlockSet& old, BlockSet& set) {
  absl::Status malformed = Unavailable("the coordinator planned a piece outside its block.");
  ASSIGN_OR_RETURN(const PieceList blocks, PieceList::Unpack(plan.blocks()));
  ASSIGN_OR_RETURN(set.lists.emplace_back(), PieceList::Unpack(plan.pieces()));
  const PieceList& list = set.lists.back();
  const int count = static_cast<int>(blocks.size());
  if (std::min({plan.shards_size(), plan.kind_of_block_size(), plan.piece_counts_size()}) < count)
    return malformed;
  uint32_t first = 0;
  for (int i = 0; i < count; first += plan.piece_counts(i++)) {
    if (std::cmp_greater_equal(plan.kind_of_block(i), plan.kinds_size()) ||
        plan.piece_counts(i) > list.size() - first)
      return malformed;
    const pb::SourcePlan::Kind& kind = plan.kinds(static_cast<int>(plan.kind_of_block(i)));
    const Piece whole = blocks[i];
    set.blocks.push_back({whole.block, whole.box, whole.salt, Dtype{kind.dtype(), whole.width}, member,
                          plan.shards(i), kind.frozen(), kind.parameter(), &list, first,
                          plan.piece_counts(i)});
    StoredBlock& block = set.blocks.back();
    int64_t covered = 0;
    for (uint32_t number = 0; number < block.pieces; ++number) {
      const Piece piece = block.piece(number);
      if (!block.box.Contains(piece.box)) return malformed;
      covered += piece.box.elements();
      block.tiled &= piece.salt == block.salt;
    }
    // Every replica covers the whole block, so pieces that add up to its size cannot overlap.
    block.tiled &= covered == block.box.elements();
    const StoredBlock* same = old.Find(block.key);
    const bool reuse = same != nullptr && same->bytes() == block.bytes() && same->frozen == block.frozen;
    block.copies = reuse ? same->copies : std::make_shared<BlockCopies>();
    set.bytes += block.frozen ? 0 : block.bytes();
    set.index[block.key] = set.blocks.size() - 1;
  }
  return absl::OkStatus();
}

}  // namespace

const StoredBlock* BlockSet::Find(uint64_t key) const {
  const auto found = index.find(key);
  return found == index.end() ? nullptr : &blocks[found->second];
}

void BlockSet::PrefetchBlock(uint64_t key) const {
  const auto* const block = reinterpret_cast<const char*>(Find(key));
  for (size_t at = 0; block != nullptr && at < sizeof(StoredBlock); at += memory::kAlignment)
    __builtin_prefetch(block + at);
}

const StoredBlock* BlockSet::Holding(const Piece& piece) const {
  const StoredBlock* block = Find(piece.block);
  return block != nullptr && block->box.Contains(piece.box) && piece.width == block->dtype.width ? block
                                                                                                 : nullptr;
}

void Store::SetNumaNode(uint64_t member, std::optional<uint32_t> node) {
  absl::MutexLock lock(&mutex_);
  numa_nodes_.erase(member);
  if (node) numa_nodes_[member] = node;
}

absl::Status Store::Replan(const google::protobuf::Map<uint64_t, pb::SourcePlan>& plans) {
  // Protobuf shuffles a map anew in each process, and a simulated schedule must replay.
  std::set<uint64_t> members;
  int64_t count = 0;
  int64_t pieces = 0;
  for (const auto& [member, plan] : plans) {
    members.insert(member);
    count += plan.shards_size();
    for (const uint32_t own : plan.piece_counts()) pieces += own;
  }
  RETURN_IF_ERROR(tables_.Set(count * kTableBytesPerBlock + pieces * kTableBytesPerSourcePiece));
  auto next = std::make_shared<BlockSet>();
  next->blocks.reserve(count);
  for (const uint64_t member : members)
    RETURN_IF_ERROR(AddBlocks(member, plans.at(member), *blocks(), *next));
  auto numbers = std::make_shared<absl::flat_hash_map<uint64_t, uint32_t>>(count + pieces);
  for (const StoredBlock& block : next->blocks) {
    for (uint32_t part = 0; part <= block.pieces; ++part)
      numbers->try_emplace(block.IdOf(part), numbers->size());
  }
  next->numbers = std::move(numbers);
  absl::MutexLock lock(&mutex_);
  blocks_ = std::move(next);
  return absl::OkStatus();
}

absl::Status Store::Reserve(Tag tag, Need need) {
  if (tag_ != tag) Release();
  tag_ = tag;
  return Allocate(false, tag, need, tag == Tag::kStore ? kSnapshotOwner : kBufferOwner);
}

void Store::Release() {
  tag_.reset();
  Free(false);
}

absl::Status Store::ReserveFrozen(Tag tag, Need need) { return Allocate(true, tag, need, kFrozenOwner); }

absl::Status Store::Allocate(bool frozen, Tag tag, Need need, const std::string& owner) {
  const Account account = account_.For(need);
  const std::shared_ptr<const BlockSet> set = blocks();
  std::vector<const StoredBlock*> bare;  // A member's lie together.
  int64_t total = 0;
  for (const StoredBlock& block : set->blocks) {
    absl::MutexLock lock(&block.copies->mutex);
    if (block.frozen != frozen || block.copies->current.bytes != nullptr) continue;
    bare.push_back(&block);
    total += memory::RoundUp(block.bytes(), memory::kAlignment);
  }
  // So that a refusal gives the whole size.
  if (total > 0) RETURN_IF_ERROR(account.Acquire(tag, owner, total).status());
  mutex_.Lock();
  auto numa_nodes = numa_nodes_;
  mutex_.Unlock();

  std::vector<Bytes> granted;
  while (granted.size() < bare.size()) {
    const uint64_t member = bare[granted.size()]->member;
    std::vector<int64_t> sizes;
    for (size_t i = granted.size(); i < bare.size() && bare[i]->member == member; ++i)
      sizes.push_back(bare[i]->bytes());
    ASSIGN_OR_RETURN(
        const std::vector<Bytes> own,
        memory::AllocateAll(account.Near(numa_nodes[member]), tag, owner, sizes,
                            tag == Tag::kStore ? memory::Sharing::kReadOnly : memory::Sharing::kPrivate));
    granted.insert(granted.end(), own.begin(), own.end());
  }
  for (size_t i = 0; i < bare.size(); ++i) {
    absl::MutexLock lock(&bare[i]->copies->mutex);
    bare[i]->copies->current = {std::move(granted[i])};
  }
  reserved_[frozen ? 1 : 0] = true;
  return absl::OkStatus();
}

void Store::Free(bool frozen) {
  if (!reserved_[frozen ? 1 : 0].exchange(false)) return;
  mutex_.Lock();
  keeper_.reset();
  mutex_.Unlock();
  const std::shared_ptr<const BlockSet> set = blocks();
  for (const StoredBlock& block : set->blocks) {
    if (block.frozen != frozen) continue;
    absl::MutexLock lock(&block.copies->mutex);
    block.copies->current = {};
    block.copies->kept.clear();
  }
}

void Store::Pin(std::vector<uint64_t> versions, uint64_t spare) {
  mutex_.Lock();
  read_ = !versions.empty();
  if (spare != 0) versions.push_back(spare);
  const bool changed = std::exchange(pinned_, versions) != versions;
  mutex_.Unlock();
  if (changed) KeepOnly(versions);
}

int64_t Store::EvictableBytes(Need need) const {
  absl::MutexLock lock(&mutex_);
  int64_t bytes = kept_bytes_ > 0 && (need >= Need::kRequired || !read_) ? account_.HeldBy(kKeptOwner) : 0;
  if (need < Need::kRequired || !evictable_) return bytes;
  if (reserved_[0]) bytes += account_.HeldBy(kSnapshotOwner) + account_.HeldBy(kBufferOwner);
  return bytes + (reserved_[1] ? account_.HeldBy(kFrozenOwner) : 0);
}

bool Store::Evict(Need need) {
  absl::MutexLock lock(&eviction_mutex_);
  if (EvictableBytes(need) == 0) return false;
  mutex_.Lock();
  const bool has_kept = kept_bytes_ > 0;
  mutex_.Unlock();
  has_kept ? KeepOnly({}) : Free(/*frozen=*/reserved_[1]);
  return true;
}

void Store::KeepOnly(const std::vector<uint64_t>& versions) {
  {
    absl::MutexLock lock(&mutex_);
    keeper_.reset();
    if (std::exchange(kept_bytes_, 0) == 0) return;
  }
  const std::shared_ptr<const BlockSet> set = blocks();
  int64_t left = 0;
  for (const StoredBlock& block : set->blocks) {
    absl::MutexLock lock(&block.copies->mutex);
    uint64_t before = 0;
    std::erase_if(block.copies->kept, [&](const BlockCopies::Copy& copy) {
      return !ServesAny(versions, std::exchange(before, copy.kept_for), copy.kept_for);
    });
    left += std::ssize(block.copies->kept) * block.bytes();
  }
  absl::MutexLock lock(&mutex_);
  kept_bytes_ += left;
}

std::byte* Store::KeepIfPinned(const StoredBlock& block, BlockCopies& copies) const {
  const uint64_t newest_kept = copies.kept.empty() ? 0 : copies.kept.back().kept_for;
  const uint64_t version = copies.current.version;
  absl::ReleasableMutexLock lock(&mutex_);
  if (!ServesAny(pinned_, newest_kept, version)) return nullptr;
  if (!keeper_) keeper_.emplace(account_.For(Need::kCache), Tag::kStaging, kKeptOwner);
  absl::StatusOr<Bytes> bytes = keeper_->Allocate(block.bytes());
  if (bytes.ok()) kept_bytes_ += block.bytes();
  const uint64_t kept_for = version == BlockCopies::kAdopted ? std::ranges::max(pinned_) : version;
  lock.Release();
  if (!bytes.ok()) return nullptr;
  std::memcpy(bytes->get(), copies.current.bytes.get(), block.bytes());
  return copies.kept.emplace_back(BlockCopies::Copy{*std::move(bytes), version, kept_for}).bytes.get();
}

}  // namespace weightsync::store
