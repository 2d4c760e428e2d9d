#pragma once

#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "agent/plan/layout.h"

namespace weightsync {

// Tells, from names alone, which of an engine's tensors its own loader writes wholly at every update. The
// others must be saved before their memory is given up, so it errs on their side.
class LoaderReach {
 public:
  // `own` are the rank's shards, and `given` those that its loader is given, if it has had a plan. All three
  // must outlive this.
  LoaderReach(std::span<const Shard> own, std::span<const Shard> given,
              const std::vector<std::string>& exclude);

  // The shard is one of the rank's LOADED ones.
  bool Rewrites(const Shard& shard) const;
  // Whether the loader may be denied a tensor that it would take.
  bool denied() const { return !denied_.empty() || unnamed_denied_; }

 private:
  using Names = std::set<std::string_view>;

  const std::vector<std::string>& exclude_;
  Names given_;
  Names fused_;  // Given, and the engine has no tensor of that name.
  Names denied_;
  bool unnamed_denied_ = false;  // Something is excluded, and the loader has not said what it needs.
};

}  // namespace weightsync
