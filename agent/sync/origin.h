#pragma once

#include <map>
#include <optional>

#include "agent/sync/borrowing.h"
#include "agent/sync/port.h"
#include "agent/sync/source.h"
#include "agent/transport/transport.h"

namespace weightsync {

// Serves a trainer's node's pieces: from its deltas, else from its store, else from a trainer rank
// that is inside a call. Whole pieces are fingerprinted as they are read, so a piece that is no longer
// the one asked for is never sent.
class Origin final : public Supplier {
 public:
  Origin(Holdings& holdings, const HostKernels& kernels) : holdings_(holdings), kernels_(kernels) {}

  void AddRank(uint64_t member, const Port& port);
  void RemoveRank(uint64_t member);
  // Whatever is read from the rank is `version`, until that is set to zero. It has no fingerprints yet.
  void SetStanding(uint64_t member, uint64_t version);

  absl::StatusOr<pb::Description> Describe(const pb::DescribeRequest& request, const Wait& wait) override;
  absl::Status Fetch(const pb::FetchRequest& request, Gpu* berth, const Wait& wait,
                     const ParcelHandler& handler) override;
  absl::Status Feed(const pb::FeedRequest& request, const Wait& wait, const ParcelHandler& handler) override;

  // For this node's own engines, which can do without frames.
  std::shared_ptr<const BlockSet> blocks() const { return holdings_.store.blocks(); }
  // The piece where it lies in the store, if ranks can map that and it seems to hold `target`, of `version`.
  std::optional<Loan> Lend(const StoredBlock& block, const Piece& piece, uint64_t target,
                           uint64_t version) const;
  // Whether the node has any bytes of the block.
  static bool Stores(const StoredBlock& block);
  // Whether the block's rank could now pass it on without its leaving the GPU.
  bool ServesOnDevice(const StoredBlock& block) const;
  Borrowing Borrow(const Wait& wait) const;
  // Takes what has just been read from the block's rank as the piece in `version`, if the rank stands at
  // that.
  bool Admit(const StoredBlock& block, uint64_t piece, uint64_t version, uint64_t fingerprint) const;
  // Whether the whole piece counts as a delta from `held`.
  bool ChangedDensely(uint64_t piece, std::optional<uint64_t> held) const {
    return held && holdings_.journal.ChangedDensely(piece, *held);
  }

 private:
  struct Order {
    Piece piece;
    std::optional<uint64_t> held;
    uint64_t target;
    Checksummed checksummed = Checksummed::kYes;
  };
  struct Packing;

  // Fill `out` if the node's deltas can, or its store.
  bool Replay(const Order& order, pb::Delivery& out) const;
  void ReadStore(const BlockSet& blocks, const Order& order, pb::Delivery& out) const;
  // The label of the whole piece that answers `order`. It notes in `out` whether that counts as a delta.
  FrameLabel LabelWhole(const Order& order, pb::Delivery& out) const;
  // Fills `out` if `view` is the order's target.
  bool EncodeIfTarget(const ConstView& view, uint64_t fingerprint, const Order& order,
                      pb::Delivery& out) const;
  // For pieces of a layout that joined after `version` was published. False if some cannot be told.
  bool DescribeBlock(const StoredBlock& block, uint64_t version,
                     const std::vector<std::pair<Piece, uint64_t*>>& pieces, const Wait& wait) const;
  // Adds a delivery to the parcel. It is filled by the time that the packing's borrowing has finished.
  void Pack(const BlockSet& blocks, const pb::FetchRequest& request, const pb::Want& want,
            Packing& packing) const;
  bool Stands(const StoredBlock& block, uint64_t version) const;
  std::optional<Port> PortOf(uint64_t member) const;

  Holdings& holdings_;
  const HostKernels& kernels_;
  mutable absl::Mutex mutex_;
  std::map<uint64_t, uint64_t> standing_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Port> ports_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync
