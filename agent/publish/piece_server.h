#pragma once

#include <map>
#include <optional>

#include "agent/publish/live_tensor_reader.h"
#include "agent/publish/trainer_store.h"
#include "agent/transport/batches.h"

namespace weightsync::publish {

// Serves a trainer's node's pieces: from its deltas, else from its store, else from a trainer rank
// that is inside a call. Whole pieces are fingerprinted as they are read, so a piece that is no longer
// the one asked for is never sent.
class PieceServer final : public transport::Peer {
 public:
  // Whole pieces for other nodes are read into the buffers of `pool`, unless it is null.
  PieceServer(const Account& account, TrainerStore& store, transport::BufferPool* pool = nullptr)
      : account_(account), store_(store), pool_(pool) {}

  // Pieces may be read from `memory`, unless it is null.
  void SetRank(uint64_t member, const RankMemory* memory);
  // Whatever is read from the rank is `version`, until that is set to zero. It has no fingerprints yet.
  void SetDeferred(uint64_t member, uint64_t version);

  absl::Status Read(const pb::PieceQuery& query, Gpu* gpu, const Wait& wait,
                    const BatchHandler& handler) override;

  // For this node's own engines, which can do without frames.

  // Nothing if it cannot tell every fingerprint.
  std::optional<pb::Manifest> Describe(const PieceList& list, uint64_t version, uint64_t incarnation,
                                       bool may_defer, const Wait& wait) const;
  std::shared_ptr<const store::BlockSet> blocks() const { return store_.store().blocks(); }
  const store::FrameLog& deltas() const { return store_.deltas(); }
  // The piece where it lies in the store, if ranks can map that and it seems to hold `target`, of `version`.
  std::optional<store::Loan> Lend(const StoredBlock& block, const Piece& piece, uint64_t target,
                                  uint64_t version) const;
  // Whether the node has any bytes of the block.
  static bool Stores(const StoredBlock& block);
  // Whether the block's rank could now pass it on without its leaving the GPU.
  bool ServesOnDevice(const StoredBlock& block) const;
  LiveTensorReader NewReader(const Wait& wait) const;
  // Records a fingerprint that has just been read from the rank. False unless it has deferred `version`.
  bool RecordDeferred(const StoredBlock& block, uint64_t piece, uint64_t version, uint64_t fingerprint) const;
  // Whether the whole piece counts as a delta from `held`.
  bool ChangedDensely(uint64_t piece, std::optional<uint64_t> held) const {
    return held && store_.manifests().ChangedDensely(piece, *held);
  }

 private:
  struct Request {
    Piece piece;
    std::optional<uint64_t> held;
    uint64_t target;
    delta::Checksummed checksummed = delta::Checksummed::kYes;
    uint32_t number = 0;            // In its Get.
    uint64_t deferred_version = 0;  // Unless it is zero, the target is whatever the rank has of that version.
  };
  struct PendingBatch;

  absl::Status Get(const pb::PieceQuery& query, const transport::QueriedPieces& pieces, Gpu* gpu,
                   const Wait& wait, const BatchHandler& handler);
  absl::Status Watch(const pb::PieceQuery& query, const transport::QueriedPieces& pieces, const Wait& wait,
                     const BatchHandler& handler);
  // Fills `out` if the node's store can.
  void ReadStore(const store::BlockSet& blocks, const Request& request, transport::BatchBuilder& builder,
                 pb::Delivery& out) const;
  // The label of the whole piece that answers `request`. It notes in `out` whether that counts as a delta.
  delta::FrameLabel LabelWhole(const Request& request, uint64_t result, pb::Delivery& out) const;
  // The same for what a rank has read, unless that is not wanted after all.
  std::optional<delta::FrameLabel> Admit(const Request& request, const StoredBlock& block,
                                         uint64_t fingerprint, pb::Delivery& out) const;
  // For pieces of a layout that joined after `version` was published. False if some cannot be told.
  bool DescribeBlock(const StoredBlock& block, uint64_t version,
                     const std::vector<std::pair<Piece, uint64_t*>>& pieces, const Wait& wait) const;
  // Adds a delivery to the batch, unless that is too full. It is filled once the batch has been settled.
  bool Pack(const store::BlockSet& blocks, const pb::PieceQuery& query, Request request,
            std::optional<uint64_t> target, PendingBatch& pending) const;
  // Waits for the batch's reads, and makes frames of them. Fails only if a GPU has.
  absl::Status Settle(const store::BlockSet& blocks, PendingBatch& pending) const;
  // So that an error which the lack of memory has caused says so.
  void NoteRefusal(pb::PieceBatch& batch) const;
  bool HasDeferred(const StoredBlock& block, uint64_t version) const;
  std::optional<RankMemory> MemoryOf(uint64_t member) const;

  const Account account_;
  TrainerStore& store_;
  transport::BufferPool* const pool_;
  const HostKernels& kernels_ = store_.kernels();
  mutable absl::Mutex mutex_;
  std::map<uint64_t, uint64_t> deferred_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, RankMemory> ranks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::publish
