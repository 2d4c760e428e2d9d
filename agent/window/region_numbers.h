#pragma once

#include <utility>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "agent/window/step.h"

namespace weightsync {

// The numbers by which a rank knows its regions. They count from 0, in the order of first use.
class RegionNumbers {
 public:
  // Also says whether the region is new.
  std::pair<int64_t, bool> Of(const Region& region) {
    // Updates go through the regions in the same order, and a large table is not in cache.
    for (const size_t guess : {last_, last_ + 1}) {
      if (guess < in_order_.size() && *in_order_[guess] == region) return {last_ = guess, false};
    }
    const auto [entry, added] = numbers_.try_emplace(region, in_order_.size());
    if (added) in_order_.push_back(&entry->first);
    return {last_ = entry->second, added};
  }

  size_t size() const { return in_order_.size(); }

  void Clear() {
    in_order_.clear();
    numbers_.clear();
  }

 private:
  absl::node_hash_map<Region, size_t> numbers_;
  std::vector<const Region*> in_order_;
  size_t last_ = 0;
};

}  // namespace weightsync
