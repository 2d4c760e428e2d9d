#pragma once

#include "agent/audit/inventory.h"
#include "agent/distribute/distribution.h"
#include "agent/window/rank_memory.h"

namespace weightsync::update {

// An engine rank's plan: its pieces, numbered through all its lists, and where each lies in the rank. Its
// twins are numbered after them. It never changes.
class PieceTable {
 public:
  struct Part {
    std::shared_ptr<const PieceList> list;
    uint32_t first;
  };

  // The plan may come from a peer. Fails with a BudgetError if the ledger has no room for it.
  static absl::StatusOr<PieceTable> Create(const pb::EnginePlan& plan, const RankMemory& memory,
                                           Distribution& node);

  // Without the twins; and with them.
  uint32_t size() const { return size_; }
  uint32_t size_with_twins() const { return shards_.size(); }
  const std::vector<Part>& parts() const { return parts_; }
  // What it gets from other nodes.
  const std::shared_ptr<const distribute::Interest>& interest() const { return interest_; }
  int64_t elements() const { return elements_; }

  PieceRequest RequestFor(uint32_t number) const;
  Piece piece(uint32_t number) const { return RequestFor(number).piece(); }
  uint32_t shard_number(uint32_t number) const { return shards_[number]; }
  const Shard& shard(uint32_t number) const { return layout_->shards[shards_[number]]; }
  window::Region RegionOf(uint32_t number, const Piece& piece) const {
    return {shards_[number], piece.box.Within(shard(number).box), shard(number).dtype};
  }
  std::string NameOf(uint32_t number) const { return shard(number).name + ToString(piece(number).box); }
  bool frozen(uint32_t number) const { return frozen_[shards_[number]]; }
  // It has memory in the rank only on its way to the loader.
  bool via_loader(uint32_t number) const { return shards_[number] >= first_batched_; }
  // The rank has the same piece in another place too.
  bool tied(uint32_t number) const { return tied_[number]; }

  audit::PlannedShards Planned(const RankMemory& memory) const;

 private:
  absl::Status Add(const pb::EnginePlan::Part& part, Distribution& node, distribute::PieceLists& remote);

  std::shared_ptr<const Layout> layout_;
  std::vector<Part> parts_;
  std::shared_ptr<const distribute::Interest> interest_ = std::make_shared<distribute::Interest>();
  uint32_t size_ = 0;
  int64_t elements_ = 0;
  uint32_t first_batched_ = UINT32_MAX;
  std::vector<uint32_t> shards_;
  std::vector<bool> frozen_;  // By shard.
  std::vector<bool> tied_;
  Grant grant_;
};

}  // namespace weightsync::update
