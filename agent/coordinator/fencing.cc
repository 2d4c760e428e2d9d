#include "agent/coordinator/fencing.h"

#include <algorithm>

namespace weightsync::coordinator {

// Every commit carries them to every node. A larger trainer cannot commit without the ranks that are listed.
constexpr size_t kMostRetired = 2048;

std::vector<Fencing::Known> Fencing::Rivals(const pb::Join& join) const {
  std::vector<Known> rivals;
  for (const auto& [world_size, ranks] : known_) {
    const auto [first, last] = world_size == join.world_size() ? ranks.equal_range(join.rank())
                                                               : std::pair(ranks.begin(), ranks.end());
    for (auto rival = first; rival != last; ++rival) {
      if (rival->second.token != join.token()) rivals.push_back(rival->second);
    }
  }
  return rivals;
}

bool Fencing::HasRivalAfter(const pb::Join& join, uint64_t admission) const {
  return std::ranges::any_of(Rivals(join), [&](const Known& rival) { return rival.admission > admission; });
}

void Fencing::Know(uint32_t world_size, uint32_t rank, const Known& known) {
  Ranks& ranks = known_[world_size];
  const auto [first, last] = ranks.equal_range(rank);
  const auto same =
      std::find_if(first, last, [&](const auto& entry) { return entry.second.token == known.token; });
  if (same == last) {
    ranks.emplace(rank, known);
  } else {
    same->second.admission = std::max(same->second.admission, known.admission);
  }
}

void Fencing::Retire(uint64_t token) {
  if (retired_.insert(token).second) order_.push_back(token);
  if (order_.size() <= kMostRetired) return;
  retired_.erase(order_.front());
  order_.pop_front();
}

void Fencing::Admit(const pb::Join& join, uint64_t admission) {
  if (!join.resumed()) {
    for (const Known& rival : Rivals(join)) Retire(rival.token);
    std::erase_if(known_, [&](const auto& world) { return world.first != join.world_size(); });
    known_[join.world_size()].erase(join.rank());
  }
  Know(join.world_size(), join.rank(), {join.token(), admission});
}

void Fencing::NoteCommit(const RankGroup& trainer) {
  learnt_ = UINT64_MAX;
  committers_.clear();
  for (const auto& [rank, member] : trainer.members()) committers_.push_back(member.token);
  const std::set<uint64_t> present(committers_.begin(), committers_.end());
  for (auto& [world_size, ranks] : known_) {
    std::erase_if(ranks, [&](const auto& entry) {
      if (present.contains(entry.second.token)) return false;
      Retire(entry.second.token);
      return true;
    });
  }
}

void Fencing::Learn(const pb::CommitRecord& record) {
  for (uint64_t token : record.retired()) Retire(token);
  if (record.version() <= learnt_) return;
  learnt_ = record.version();
  committers_.assign(record.tokens().begin(), record.tokens().end());
  for (uint32_t rank = 0; rank < committers_.size(); ++rank)
    Know(committers_.size(), rank, {committers_[rank], 0});
}

void Fencing::AddTo(pb::CommitRecord& record) const {
  record.mutable_tokens()->Assign(committers_.begin(), committers_.end());
  record.mutable_retired()->Assign(order_.begin(), order_.end());
}

}  // namespace weightsync::coordinator
