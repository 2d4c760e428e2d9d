#include "agent/plan/copies.h"

#include <set>
#include <span>

#include "absl/strings/str_cat.h"
#include "agent/plan/layout.h"
#include "agent/plan/piece.h"
#include "common/text.h"

namespace weightsync::plan {
namespace {

struct CopyPlanner {
  pb::Copy& AddCopy(const Holder& holder, uint64_t key, bool sent) {
    pb::Copy& copy = *plans[holder.rank].add_copies();
    copy.set_key(key);
    copy.set_sent(sent);
    copy.add_shards(holder.shard);
    return copy;
  }

  // One sum covers all the shards that the same ranks share, so a rank's answer does not grow with the model.
  void AddShared(std::span<const Holder> holders) {
    uint64_t key = 0;
    for (const Holder& holder : holders) key = Fold(key, holder.rank);
    std::vector<pb::Copy*>& copies = shared[key];
    for (size_t place = 0; place < holders.size(); ++place) {
      if (place < copies.size()) {
        copies[place]->add_shards(holders[place].shard);
      } else {
        copies.emplace_back(&AddCopy(holders[place], key, place == 0))->set_shared(true);
      }
    }
  }

  // The parts of a box that are sent from another.
  void AddOverlaps(const CanonicalTensor& tensor, uint32_t number) {
    const Holder& holder = tensor.HoldersOf(number).front();
    const Box& box = layouts[holder.rank]->shards[holder.shard].box;
    tensor.cover.ForEachPart(tensor.shape, box, [&](const Cover::Part& part) {
      const std::optional<Box> common = Intersect(box, part.box);
      if (part.of == number || !common) return;
      const uint64_t key = Fold(Fold(tensor.salt, number), part.number);
      ToProto(*common, *AddCopy(tensor.HoldersOf(part.of).front(), key, true).mutable_box());
      ToProto(*common, *AddCopy(holder, key, false).mutable_box());
    });
  }

  const Layouts& layouts;
  std::vector<pb::SourcePlan> plans;
  absl::flat_hash_map<uint64_t, std::vector<pb::Copy*>> shared;  // By key, one for each holder.
};

}  // namespace

std::vector<pb::SourcePlan> PlanCopies(const TrainerPlan& trainer, const Layouts& layouts) {
  CopyPlanner planner{layouts, std::vector<pb::SourcePlan>(layouts.size())};
  for (const CanonicalTensor& tensor : trainer.tensors) {
    if (tensor.alternate) continue;  // The trainer's own tensors are the same memory.
    for (uint32_t i = 0; i + 1 < tensor.starts.size(); ++i) {
      const std::span<const Holder> holders = tensor.HoldersOf(i);
      if (holders.size() > 1 && tensor.shared) planner.AddShared(holders);
      for (size_t place = 0; holders.size() > 1 && !tensor.shared && place < holders.size(); ++place)
        planner.AddCopy(holders[place], Fold(tensor.salt, i), place == 0);
      if (tensor.overlapping) planner.AddOverlaps(tensor, i);
    }
  }
  return std::move(planner.plans);
}

JoinedDescription JoinDescriptions(const Layouts& layouts, const std::vector<const pb::Filled*>& done) {
  if (std::ranges::all_of(done,
                          [&](const pb::Filled* own) { return own->adapter() == done.front()->adapter(); }))
    return {done.front()->adapter()};
  JoinedDescription joined;
  absl::flat_hash_map<uint64_t, size_t> first;  // By the names that it holds.
  std::set<std::string_view> taken = {""};
  for (size_t rank = 0; rank < done.size(); ++rank) {
    uint64_t names = 0;
    for (const Shard& shard : layouts[rank]->shards) names = HashText(shard.name, names);
    const std::string& own = done[rank]->adapter();
    const size_t lowest = first.try_emplace(names, rank).first->second;
    if (lowest == rank && taken.insert(own).second) absl::StrAppend(&joined.text, own, "\n");
    if (own != done[lowest]->adapter() && joined.difference.empty()) {
      joined.difference =
          absl::StrCat("Trainer rank ", rank, "'s adapter settings or extra state differ from rank ", lowest,
                       "'s, which are the ones that were published.");
    }
  }
  return joined;
}

CopyDifference CompareCopies(const Layouts& layouts, const std::vector<const pb::Filled*>& done) {
  absl::flat_hash_map<uint64_t, std::pair<size_t, uint64_t>> sent;  // By key: the rank, and its sum.
  for (size_t rank = 0; rank < done.size(); ++rank) {
    for (const pb::Copy& copy : done[rank]->copies()) {
      if (copy.sent()) sent[copy.key()] = {rank, copy.sum()};
    }
  }
  CopyDifference difference;
  std::set<std::string> names;
  std::string first;
  for (size_t rank = 0; rank < done.size(); ++rank) {
    for (const pb::Copy& copy : done[rank]->copies()) {
      const auto& [sender, sum] = sent[copy.key()];
      if (copy.sum() == sum) continue;
      difference.mixed |= copy.shared();
      if (copy.shards().empty() || copy.shards(0) >= layouts[rank]->shards.size()) continue;
      const std::string& name = layouts[rank]->shards[copy.shards(0)].name;
      if (names.empty())
        first = absl::StrCat("Trainer rank ", rank, "'s copy of ", name, " differs from rank ", sender, "'s");
      names.insert(name);
    }
  }
  if (names.empty()) return difference;
  difference.description = names.size() == 1 ? absl::StrCat(first, ", which is the one that was published.")
                                             : absl::StrCat(first, ", and so do copies of ",
                                                            Counted(std::ssize(names) - 1, "more tensor"),
                                                            ". The lowest rank's were published.");
  return difference;
}

}  // namespace weightsync::plan
