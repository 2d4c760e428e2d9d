#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "agent/plan/layout.h"

namespace weightsync::plan {

enum class Excluded { kNo, kPartly, kWholly };

// What spec.transfer.exclude leaves out of one side's shards. The globs go by that side's own names, and an
// alternate shares the fate of the shards whose memory it is.
class Exclusion {
 public:
  // `globs` must outlive this.
  Exclusion(const std::vector<std::string>& globs, const Layouts& layouts);

  Excluded Of(const Shard& shard) const;

 private:
  const std::vector<std::string>* globs_;
  absl::flat_hash_map<uint64_t, Excluded> families_;
};

}  // namespace weightsync::plan
