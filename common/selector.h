#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

namespace weightsync {

// A pod's labels. A list, because there are few on each pod and many pods.
using PodLabels = std::vector<std::pair<std::string, std::string>>;

// A Kubernetes label selector. One with no requirements matches everything.
struct Selector {
  enum class Operator { kIn, kNotIn, kExists, kDoesNotExist };

  struct Requirement {
    bool Matches(const PodLabels& labels) const {
      const auto label = std::ranges::find(labels, key, &PodLabels::value_type::first);
      const bool exists = label != labels.end();
      if (op == Operator::kExists || op == Operator::kDoesNotExist)
        return exists == (op == Operator::kExists);
      const bool listed = exists && std::ranges::find(values, label->second) != values.end();
      return listed == (op == Operator::kIn);
    }

    std::string key;
    Operator op = Operator::kIn;
    std::vector<std::string> values;
  };

  bool Matches(const PodLabels& labels) const {
    return std::ranges::all_of(requirements, [&](const Requirement& each) { return each.Matches(labels); });
  }

  std::vector<Requirement> requirements;
};

}  // namespace weightsync
