#include "agent/update/rank_digest.h"

#include <atomic>

#include "absl/container/flat_hash_set.h"
#include "agent/plan/piece.h"

namespace weightsync::update {

pb::RankDigest BlankDigest(const RankMemory& memory, const std::vector<std::optional<uint64_t>>& salts) {
  const std::vector<Shard>& shards = memory.layout->shards;
  pb::RankDigest digest;
  digest.set_loaded(memory.loaded > 0);
  for (uint32_t i = 0; i < memory.own_shards(); ++i) {
    if (!salts[i]) {
      digest.add_unwritten(i);
    } else if (const uint64_t salt = salts[i].value_or(0); salt != plan::SaltOf(shards[i].name)) {
      (*digest.mutable_salts())[i] = salt;
    }
  }
  return digest;
}

absl::StatusOr<bool> MatchesDigest(const RankMemory& memory, const pb::RankDigest& digest, const Wait& wait) {
  const std::vector<Shard>& shards = memory.layout->shards;
  const absl::flat_hash_set<uint32_t> unwritten(digest.unwritten().begin(), digest.unwritten().end());
  std::atomic<uint64_t> sum = 0;
  Pass pass(memory.pump, wait);
  for (uint32_t i = 0; i < memory.own_shards(); ++i) {
    const Shard& shard = shards[i];
    if (unwritten.contains(i) || shard.box.elements() == 0) continue;
    const auto tied = digest.salts().find(i);
    const uint64_t salt = tied != digest.salts().end() ? tied->second : plan::SaltOf(shard.name);
    RETURN_IF_ERROR(window::AddToSum(pass, i, shard, shard.box, salt, sum));
  }
  RETURN_IF_ERROR(pass.Finish());
  return sum == digest.sum();
}

}  // namespace weightsync::update
