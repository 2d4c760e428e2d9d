#include "agent/sync/receipt.h"

#include <atomic>

#include "absl/container/flat_hash_set.h"
#include "agent/plan/piece.h"

namespace weightsync {

pb::Receipt BlankReceipt(const Port& port, const std::vector<Salted>& written) {
  const std::vector<Shard>& shards = port.layout->shards;
  std::vector<std::optional<uint64_t>> salts(shards.size());
  for (const Salted& part : written) salts[part.shard] = part.salt;
  pb::Receipt receipt;
  receipt.set_loaded(port.loaded > 0);
  for (uint32_t i = 0; i < port.own_shards(); ++i) {
    if (!salts[i]) {
      receipt.add_unwritten(i);
    } else if (const uint64_t salt = salts[i].value_or(0); salt != SaltOf(shards[i].name)) {
      (*receipt.mutable_salts())[i] = salt;
    }
  }
  return receipt;
}

absl::StatusOr<bool> Honours(const Port& port, const pb::Receipt& receipt, const Wait& wait) {
  const std::vector<Shard>& shards = port.layout->shards;
  const absl::flat_hash_set<uint32_t> unwritten(receipt.unwritten().begin(), receipt.unwritten().end());
  std::atomic<uint64_t> sum = 0;
  const auto add = [&sum](const Contents& contents) {
    sum += contents.fingerprint;
    return absl::OkStatus();
  };
  Pass pass(port.pump, wait);
  for (uint32_t i = 0; i < port.own_shards(); ++i) {
    const Shard& shard = shards[i];
    if (unwritten.contains(i) || shard.box.elements() == 0) continue;
    const auto tied = receipt.salts().find(i);
    const uint64_t salt = tied != receipt.salts().end() ? tied->second : SaltOf(shard.name);
    for (const Box& box : Cut(shard.box, kBlockBytes / shard.dtype.width)) {
      const absl::StatusOr<Region> region = port.RegionOf(i, box);
      if (!region.ok()) return region.status();
      RETURN_IF_ERROR(pass.Add(Step::Fingerprint(*region, {box.offset, salt}, add)));
    }
  }
  RETURN_IF_ERROR(pass.Finish());
  return sum == receipt.sum();
}

}  // namespace weightsync
