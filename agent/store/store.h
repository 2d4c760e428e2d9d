#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "agent/memory/arena.h"
#include "agent/plan/piece_list.h"
#include "agent/tensor/view.h"
#include "peer.pb.h"

namespace weightsync::store {

// The bytes that a node holds of one block. Readers and the publishing rank meet at `mutex`, so a
// piece is always read from one version.
struct BlockCopies {
  // The version of a copy that engines have filled, piece by piece. Only a fingerprint shows what it holds.
  static constexpr uint64_t kAdopted = uint64_t{1} << 63;

  struct Copy {
    Bytes bytes;
    uint64_t version = 0;   // Zero until it is written. It may be a version that was never committed.
    uint64_t kept_for = 0;  // Of a kept one: the newest pinned version that it may serve.
  };

  void NoteChanges(int64_t count, int64_t elements) {
    changed_share.store(static_cast<double>(count) / static_cast<double>(elements),
                        std::memory_order_relaxed);
  }

  // Of its elements, in the last version. The next is most often alike.
  std::atomic<double> changed_share = 0;
  absl::Mutex mutex;
  Copy current ABSL_GUARDED_BY(mutex);  // Overwritten in place. It has no bytes if none were granted.
  // The fingerprints of the block's pieces and then its own, by id, as they were in `fingerprinted`.
  absl::InlinedVector<std::pair<uint64_t, uint64_t>, 3> fingerprints ABSL_GUARDED_BY(mutex);
  uint64_t fingerprinted ABSL_GUARDED_BY(mutex) = 0;
  // Overwritten states that a round still reads, and that no delta leads back to.
  std::vector<Copy> kept ABSL_GUARDED_BY(mutex);
};

// A block as the present plan has it.
struct StoredBlock {
  int64_t bytes() const { return box.elements() * dtype.width; }
  template <typename Byte>
  BasicView<Byte> ViewOf(Byte* data, const Box& part) const {
    return BasicView<Byte>::Dense(data, dtype.width, box.extent).Sub(part.Within(box));
  }

  Piece piece(uint32_t number) const { return (*list)[first_piece + number]; }
  // The id of one of its pieces or, for the number after the last, its own key.
  uint64_t IdOf(uint32_t part) const { return part < pieces ? list->id(first_piece + part) : key; }

  uint64_t key;
  Box box;
  uint64_t salt;
  Dtype dtype;
  uint64_t member;  // The rank that fills it.
  uint32_t shard;
  bool frozen;  // See pb::SourcePlan.
  bool parameter;
  const PieceList* list;  // Its member's, in which its own pieces lie together.
  uint32_t first_piece;
  uint32_t pieces;
  // Whether the pieces hold each element once, so that their fingerprints add up to the block's.
  bool tiled = true;
  std::shared_ptr<BlockCopies> copies;
};

// The blocks of one plan. Immutable, but for their copies.
struct BlockSet {
  const StoredBlock* Find(uint64_t key) const;
  // Starts to bring the block's entry into the CPU's cache or, once that has come, the block itself. With
  // many small tensors, each lookup would otherwise wait for memory three times.
  void PrefetchEntry(uint64_t key) const { index.prefetch(key); }
  void PrefetchBlock(uint64_t key) const;
  // The block that the piece lies in, or null. The piece may come from a peer.
  const StoredBlock* Holding(const Piece& piece) const;

  std::vector<StoredBlock> blocks;  // By member.
  std::deque<PieceList> lists;
  absl::flat_hash_map<uint64_t, uint32_t> index;
  // A number for each piece's id and each block's key.
  std::shared_ptr<const absl::flat_hash_map<uint64_t, uint32_t>> numbers;
  int64_t bytes = 0;  // Of those that are not frozen.
};

// What the ledger counts for the tables of a trainer's node: the blocks, their manifests and changes, and a
// list of the pieces for each subscriber.
inline constexpr int64_t kTableBytesPerBlock = 448;
inline constexpr int64_t kTableBytesPerSourcePiece = 224;

// The bytes of the blocks that this node's trainer ranks publish. The methods from Replan to Pin are
// called one at a time; the rest from any thread.
class Store final : public memory::Evictable {
 public:
  explicit Store(Account account)
      : account_(std::move(account)), offer_(account_.ledger.Offer(account_.sync, *this)) {}

  std::shared_ptr<const BlockSet> blocks() const {
    absl::MutexLock lock(&mutex_);
    return blocks_;
  }

  // Whether any block may have bytes.
  bool holds_any() const {
    absl::MutexLock lock(&mutex_);
    return reserved_[0] || reserved_[1] || kept_bytes_ > 0;
  }

  // Where the member's blocks are to lie from now on. It is forgotten with nothing.
  void SetNumaNode(uint64_t member, std::optional<uint32_t> node);

  // Blocks that are in the new plan too keep their bytes.
  absl::Status Replan(const google::protobuf::Map<uint64_t, pb::SourcePlan>& plans);

  // Gives every block that is not frozen memory under `tag`, or fails and gives none any that it lacked.
  // Under Tag::kStore ranks can map it, and each member's blocks have arenas of their own.
  absl::Status Reserve(Tag tag, Need need);
  void Release();
  std::optional<Tag> tag() const { return tag_; }
  // The same for the frozen blocks, which keep the tag that they were granted under.
  absl::Status ReserveFrozen(Tag tag, Need need);
  void ReleaseFrozen() { Free(true); }
  // Whether a required grant may take all the blocks' memory. Once this has returned false, none will.
  void SetEvictable(bool evictable) {
    absl::MutexLock lock(&eviction_mutex_);
    evictable_ = evictable;
  }

  // Notes the versions that rounds are reading, and frees what was kept for any others. `spare`, unless it is
  // 0, is kept as they are, but its copies count as a cache.
  void Pin(std::vector<uint64_t> versions, uint64_t spare);
  int64_t EvictableBytes(Need need) const override;
  bool Evict(Need need) override;

  // Whether KeepIfPinned could now keep every block.
  bool HasRoomForCopy() const { return account_.For(Need::kCache).Headroom() >= blocks()->bytes; }
  // To be called for a write that no delta undoes. Without room for a copy, the reader moves on to
  // the newer version. Returns the copy, if it made one.
  std::byte* KeepIfPinned(const StoredBlock& block, BlockCopies& copies) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(copies.mutex);

 private:
  absl::Status Allocate(bool frozen, Tag tag, Need need, const std::string& owner);
  void Free(bool frozen);
  // Frees the kept copies that serve none of these versions.
  void KeepOnly(const std::vector<uint64_t>& versions);

  const Account account_;
  std::optional<Tag> tag_;
  memory::Charge tables_{account_, "the trainer's plan"};
  std::atomic<bool> reserved_[2] = {};  // By whether the blocks are frozen.
  absl::Mutex eviction_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::atomic<bool> evictable_ = false;
  mutable absl::Mutex mutex_;
  std::shared_ptr<const BlockSet> blocks_ ABSL_GUARDED_BY(mutex_) = std::make_shared<BlockSet>();
  std::map<uint64_t, std::optional<uint32_t>> numa_nodes_ ABSL_GUARDED_BY(mutex_);  // By member.
  std::vector<uint64_t> pinned_ ABSL_GUARDED_BY(mutex_);
  bool read_ ABSL_GUARDED_BY(mutex_) = false;  // A round has pinned one of them.
  mutable int64_t kept_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  mutable std::optional<memory::Carver> keeper_ ABSL_GUARDED_BY(mutex_);
  const std::shared_ptr<const void> offer_;  // Last, so that it is withdrawn first.
};

}  // namespace weightsync::store

namespace weightsync {
using store::StoredBlock;
}  // namespace weightsync
