#include "agent/update/piece_table.h"

namespace weightsync::update {

absl::StatusOr<PieceTable> PieceTable::Create(const pb::EnginePlan& plan, const RankMemory& memory,
                                              Distribution& node) {
  PieceTable table;
  table.layout_ = memory.layout;
  int64_t pieces = 0;
  for (const pb::EnginePlan::Part& part : plan.parts()) pieces += part.shards_size();
  ASSIGN_OR_RETURN(table.grant_, node.account.Acquire(Tag::kPlan, "the plan of " + memory.name,
                                                      pieces * plan::kTableBytesPerRankPiece + 1));
  table.shards_.reserve(pieces);
  distribute::Interest interest{memory.layout->hash};
  for (const pb::EnginePlan::Part& part : plan.parts())
    RETURN_IF_ERROR(table.Add(part, node, interest.lists));
  table.size_ = table.shards_.size();
  table.tied_.resize(table.size_);
  for (const auto& [list, first] : table.parts_) {
    absl::flat_hash_map<uint64_t, uint32_t> seen(list->size());
    for (uint32_t i = 0; i < list->size(); ++i) {
      table.elements_ += list->elements(i);
      if (const auto [other, added] = seen.try_emplace(list->id(i), first + i); !added)
        table.tied_[first + i] = table.tied_[other->second] = true;
    }
  }
  for (const pb::EnginePlan::Part& part : plan.twins())
    RETURN_IF_ERROR(table.Add(part, node, interest.twins));
  table.interest_ = std::make_shared<distribute::Interest>(std::move(interest));
  table.frozen_.resize(memory.layout->shards.size());
  for (const uint32_t shard : plan.frozen_shards()) {
    if (shard < table.frozen_.size()) table.frozen_[shard] = true;
  }
  if (memory.loads_in_batches()) table.first_batched_ = memory.own_shards();
  return table;
}

absl::Status PieceTable::Add(const pb::EnginePlan::Part& part, Distribution& node,
                             distribute::PieceLists& remote) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const PieceList> list, node.manifests.ListOf(part));
  absl::Status misfit = Unavailable("a rank's plan does not fit its shards.");
  if (list->size() == 0 || std::cmp_not_equal(list->size(), part.shards_size())) return misfit;
  parts_.push_back({list, static_cast<uint32_t>(shards_.size())});
  if (list->source() != node.peers.self()) remote.push_back(list);
  for (uint32_t i = 0; i < list->size(); ++i) {
    const uint32_t number = shards_.emplace_back(part.shards(static_cast<int>(i)));
    if (number >= layout_->shards.size() || layout_->shards[number].dtype.width != list->width(i) ||
        !layout_->shards[number].box.Contains((*list)[i].box)) {
      return misfit;
    }
  }
  return absl::OkStatus();
}

PieceRequest PieceTable::RequestFor(uint32_t number) const {
  const Part& part = *std::prev(std::ranges::upper_bound(parts_, number, {}, &Part::first));
  return {part.list.get(), number - part.first, number};
}

audit::PlannedShards PieceTable::Planned(const RankMemory& memory) const {
  const std::vector<Shard>& shards = layout_->shards;
  audit::PlannedShards planned;
  std::vector<bool> written(shards.size());      // By view.
  absl::flat_hash_map<uint64_t, bool> families;  // That are written through alternates: whether trained.
  for (uint32_t i = 0; i < size_; ++i) {
    written[shard(i).view] = true;
    if (!frozen(i)) planned.trained.insert(shards_[i]);
    if (shard(i).Is(pb::Shard::OPTIONAL)) planned.optional.insert(shards_[i]);
    if (shard(i).alternate()) families[shard(i).relations().family] = !frozen(i);
  }
  for (uint32_t i = 0; i < shards.size(); ++i) {
    const auto family = families.find(shards[i].relations().family);
    if (family != families.end() && family->second) planned.trained.insert(i);
    if (family != families.end() || shards[i].alternate() || shards[i].relations().within) continue;
    if (shards[i].Is(pb::Shard::SELF_KEPT)) continue;
    if (shards[i].view == i && !written[i] && shards[i].box.elements() > 0 && !memory.IsLoaders(shards[i]))
      planned.unwritten.push_back(i);
  }
  return planned;
}

}  // namespace weightsync::update
