#include "agent/store/store.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <set>

#include "agent/tensor/wire.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync {
namespace {

// The arenas of kept copies grow with them: little is granted and not used, and large ones get huge pages.
constexpr int64_t kShareOfKept = 8;
constexpr int64_t kLargestKeptArena = 16 << 20;

bool IsBlock(const Box& box, uint32_t width) {
  if (box.extent.empty() || box.extent.size() > kMaxAxes || width > 8 || !std::has_single_bit(width) ||
      !Box::Whole(Dims(box.extent.size(), kMaxAxisLength)).Contains(box)) {
    return false;
  }
  double bytes = width;
  for (int64_t length : box.extent) bytes *= static_cast<double>(length);
  return bytes > 0 && bytes <= kBlockBytes;
}

absl::StatusOr<StoredBlock> ParseBlock(const pb::SourceBlock& in, uint64_t member) {
  StoredBlock block{in.key(), FromProto(in.box()), in.salt(),   {in.dtype(), static_cast<int>(in.width())},
                    member,   in.shard(),          in.frozen(), in.parameter()};
  if (!IsBlock(block.box, in.width()))
    return Unavailable("the coordinator planned a block of an impossible size.");
  int64_t covered = 0;
  bool salted_alike = true;
  for (const pb::Piece& message : in.pieces()) {
    const Piece& piece = block.pieces.emplace_back(message);
    if (!block.box.Contains(piece.box) || piece.box.elements() == 0) {
      return Unavailable("the coordinator planned a piece outside its block.");
    }
    covered += piece.box.elements();
    salted_alike &= piece.salt == block.salt;
  }
  // Every replica covers the whole block, so pieces that add up to its size cannot overlap.
  block.tiled = salted_alike && covered == block.box.elements();
  return block;
}

}  // namespace

const StoredBlock* BlockSet::Find(uint64_t key) const {
  const auto found = index.find(key);
  return found == index.end() ? nullptr : &blocks[found->second];
}

const StoredBlock* BlockSet::Holding(const Piece& piece) const {
  const StoredBlock* block = Find(piece.block);
  return block != nullptr && block->box.Contains(piece.box) && piece.box.elements() > 0 ? block : nullptr;
}

std::shared_ptr<const BlockSet> Store::blocks() const {
  absl::MutexLock lock(&mutex_);
  return blocks_;
}

void Store::SetNumaNode(uint64_t member, std::optional<uint32_t> node) {
  absl::MutexLock lock(&mutex_);
  numa_nodes_.erase(member);
  if (node) numa_nodes_[member] = node;
}

absl::Status Store::Replan(const google::protobuf::Map<uint64_t, pb::SourcePlan>& plans) {
  const std::shared_ptr<const BlockSet> old = blocks();
  auto next = std::make_shared<BlockSet>();
  // Protobuf shuffles a map anew in each process, and a simulated schedule must replay.
  std::set<uint64_t> members;
  for (const auto& [member, plan] : plans) members.insert(member);
  for (const uint64_t member : members) {
    for (const pb::SourceBlock& message : plans.at(member).blocks()) {
      absl::StatusOr<StoredBlock> block = ParseBlock(message, member);
      if (!block.ok()) return block.status();
      const StoredBlock* same = old->Find(block->key);
      const bool reuse = same != nullptr && same->bytes() == block->bytes() && same->frozen == block->frozen;
      block->copies = reuse ? same->copies : std::make_shared<BlockCopies>();
      next->bytes += block->frozen ? 0 : block->bytes();
      next->index[block->key] = next->blocks.size();
      next->blocks.push_back(*std::move(block));
    }
  }
  absl::MutexLock lock(&mutex_);
  blocks_ = std::move(next);
  return absl::OkStatus();
}

absl::Status Store::Reserve(Tag tag) {
  if (tag_ != tag) Release();
  tag_ = tag;
  return Allocate(false, tag, tag == Tag::kStore ? "the trainer's snapshot" : "the undelivered version");
}

void Store::Release() {
  if (std::exchange(tag_, std::nullopt)) Free(false);
}

absl::Status Store::StageBase(Tag tag) {
  base_staged_ = true;
  return Allocate(true, tag, "the frozen base");
}

void Store::ReleaseBase() {
  if (std::exchange(base_staged_, false)) Free(true);
}

absl::Status Store::Allocate(bool frozen, Tag tag, const std::string& owner) const {
  const std::shared_ptr<const BlockSet> set = blocks();
  std::vector<const StoredBlock*> bare;  // A member's lie together.
  int64_t total = 0;
  for (const StoredBlock& block : set->blocks) {
    absl::MutexLock lock(&block.copies->mutex);
    if (block.frozen != frozen || block.copies->current.bytes != nullptr) continue;
    bare.push_back(&block);
    total += RoundUp(block.bytes(), kAlignment);
  }
  // So that a refusal gives the whole size.
  if (total > 0) RETURN_IF_ERROR(account_.Acquire(tag, owner, total).status());
  mutex_.Lock();
  auto numa_nodes = numa_nodes_;
  mutex_.Unlock();

  std::vector<Bytes> granted;
  while (granted.size() < bare.size()) {
    const uint64_t member = bare[granted.size()]->member;
    std::vector<int64_t> sizes;
    for (size_t i = granted.size(); i < bare.size() && bare[i]->member == member; ++i)
      sizes.push_back(bare[i]->bytes());
    const auto own = AllocateAll(account_.Near(numa_nodes[member]), tag, owner, sizes,
                                 tag == Tag::kStore ? Sharing::kReadOnly : Sharing::kPrivate);
    if (!own.ok()) return own.status();
    granted.insert(granted.end(), own->begin(), own->end());
  }
  for (size_t i = 0; i < bare.size(); ++i) {
    absl::MutexLock lock(&bare[i]->copies->mutex);
    bare[i]->copies->current = {std::move(granted[i])};
  }
  return absl::OkStatus();
}

void Store::Free(bool frozen) const {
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

void Store::Pin(const std::vector<uint64_t>& versions, uint64_t spare) {
  mutex_.Lock();
  pinned_ = versions;
  read_ = !versions.empty();
  if (spare != 0) pinned_.push_back(spare);
  const uint64_t oldest = pinned_.empty() ? UINT64_MAX : std::ranges::min(pinned_);
  mutex_.Unlock();
  DropKeptBefore(oldest);
}

int64_t Store::evictable_bytes() const {
  absl::MutexLock lock(&mutex_);
  return read_ ? 0 : kept_bytes_;
}

bool Store::EvictOldest() {
  if (evictable_bytes() == 0) return false;
  DropKeptBefore(UINT64_MAX);
  return true;
}

void Store::DropKeptBefore(uint64_t version) {
  {
    absl::MutexLock lock(&mutex_);
    keeper_.reset();
    if (std::exchange(kept_bytes_, 0) == 0) return;
  }
  const std::shared_ptr<const BlockSet> set = blocks();
  int64_t left = 0;
  for (const StoredBlock& block : set->blocks) {
    absl::MutexLock lock(&block.copies->mutex);
    std::erase_if(block.copies->kept, [&](const BlockCopies::Copy& copy) { return copy.kept_for < version; });
    left += std::ssize(block.copies->kept) * block.bytes();
  }
  absl::MutexLock lock(&mutex_);
  kept_bytes_ += left;
}

bool Store::HasRoomForCopy() const { return account_.ledger.Headroom(account_.sync) >= blocks()->bytes; }

std::byte* Store::KeepIfPinned(const StoredBlock& block, BlockCopies& copies) const {
  const uint64_t newest_kept = copies.kept.empty() ? 0 : copies.kept.back().kept_for;
  const uint64_t version = copies.current.version;
  absl::ReleasableMutexLock lock(&mutex_);
  if (std::ranges::none_of(pinned_, [&](uint64_t pin) { return newest_kept < pin && pin <= version; }))
    return nullptr;
  if (!keeper_)
    keeper_.emplace(account_.WithoutEviction(), Tag::kStaging, "a version that replicas may still read");
  absl::StatusOr<Bytes> bytes =
      keeper_->Allocate(block.bytes(), std::min(keeper_->mapped() / kShareOfKept, kLargestKeptArena));
  if (!bytes.ok()) bytes = keeper_->Allocate(block.bytes(), 0);
  if (bytes.ok()) kept_bytes_ += block.bytes();
  const uint64_t kept_for = version == BlockCopies::kAdopted ? std::ranges::max(pinned_) : version;
  lock.Release();
  if (!bytes.ok()) return nullptr;
  std::memcpy(bytes->get(), copies.current.bytes.get(), block.bytes());
  return copies.kept.emplace_back(BlockCopies::Copy{*std::move(bytes), version, kept_for}).bytes.get();
}

}  // namespace weightsync
