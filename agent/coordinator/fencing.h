#pragma once

#include <deque>
#include <map>
#include <set>
#include <vector>

#include "agent/coordinator/rank_group.h"

namespace weightsync::coordinator {

// Remembers which trainer ranks have been superseded. One that was away at the time has not heard of it, and
// may come back to find its place empty. Commits carry this to the nodes, and so to the next coordinator.
class Fencing {
 public:
  bool Retired(uint64_t token) const { return retired_.contains(token); }
  // Whether a new rank would supersede one, present or not, whose admission came after that one.
  bool HasRivalAfter(const pb::Join& join, uint64_t admission) const;

  void Admit(const pb::Join& join, uint64_t admission);
  // Every other rank that is known was superseded by these.
  void NoteCommit(const RankGroup& trainer);
  void Learn(const pb::CommitRecord& record);
  void AddTo(pb::CommitRecord& record) const;

 private:
  struct Known {
    uint64_t token;
    uint64_t admission;  // Zero if it was under another coordinator.
  };
  using Ranks = std::multimap<uint32_t, Known>;

  void Know(uint32_t world_size, uint32_t rank, const Known& known);
  std::vector<Known> Rivals(const pb::Join& join) const;
  void Retire(uint64_t token);

  std::map<uint32_t, Ranks> known_;  // By world size. Some may have been retired since.
  std::vector<uint64_t> committers_;
  uint64_t learnt_ = 0;  // The version that they committed, if it was under another coordinator.
  std::set<uint64_t> retired_;
  std::deque<uint64_t> order_;
};

}  // namespace weightsync::coordinator
