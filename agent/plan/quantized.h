#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "agent/plan/format.h"
#include "agent/plan/trainer_plan.h"
#include "peer.pb.h"

namespace weightsync::plan {

// One of the trainer's tensors in one format. Its outputs are tensors like any other, in which each element
// is held by the ranks that hold the first of its floats.
struct QuantizedWeight {
  // Fails with a LayoutError that goes on from a replica's name. `floats` must outlive the result.
  static absl::StatusOr<QuantizedWeight> Plan(std::shared_ptr<const Format> format, const std::string& name,
                                              const CanonicalTensor& floats);

  // Visits the disjoint boxes of the floats, each once for every rank that is to quantise it.
  void ForEachPart(absl::FunctionRef<void(const Box&, std::span<const Holder>)> visit) const;

  std::shared_ptr<const Format> format;
  std::string name;  // As the engine spells it.
  const CanonicalTensor* floats;
  // As the format lists them. Their holders name the shards of the floats.
  std::vector<CanonicalTensor> outputs;
};

// Tells the trainer's ranks what to quantise, and numbers the shards that come of it.
class QuantizingWriter {
 public:
  // `plans` are by rank, like the trainer's `layouts`. Both must outlive this.
  QuantizingWriter(const Layouts& layouts, std::vector<pb::SourcePlan>& plans)
      : layouts_(layouts), plans_(plans), formats_(plans.size()) {}

  // Does nothing for a weight that it has been given before, by any replica.
  void Add(const QuantizedWeight& weight);
  // The number of the shard that one of the holders of `tensor` stands for.
  uint32_t ShardOf(const CanonicalTensor& tensor, const Holder& holder) const;

 private:
  pb::Quantizing::Part& AddPart(const QuantizedWeight& weight, const Box& box, const Holder& holder);

  const Layouts& layouts_;
  std::vector<pb::SourcePlan>& plans_;
  std::vector<std::map<uint64_t, uint32_t>> formats_;            // By rank and key.
  absl::flat_hash_map<uint64_t, std::vector<uint32_t>> shards_;  // By an output's salt, and its holder.
};

}  // namespace weightsync::plan
