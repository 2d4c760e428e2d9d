#include "agent/plan/samples.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "agent/plan/loader_plan.h"
#include "common/text.h"

namespace weightsync::plan {
namespace {

constexpr int kSide = 8;  // Of the grid of points.
// With fewer points than this, unrelated tensors could match by chance.
constexpr int kLeastPoints = 8;
// A match is evidence only if it is this many times closer than the one that the layout claims.
constexpr double kCloser = 6;
// A tensor that is within this share of the tolerance of its own name's is in place. That allows for a cast.
constexpr double kInPlace = 1.0 / 16;
// A random start leaves every tensor in doubt. The most doubtful are tried until so many pairs have been.
constexpr int64_t kMostPairs = 1 << 22;

using Values = absl::InlinedVector<float, Sample::kPoints>;

template <typename Visit>
void ForEachBit(uint64_t bits, Visit visit) {
  for (; bits != 0; bits &= bits - 1) visit(std::countr_zero(bits));
}

float Ranked(Values& values, size_t rank) {
  std::ranges::nth_element(values, values.begin() + static_cast<int64_t>(rank));
  return values[rank];
}

// How far two samples are apart, if the worst sixteenth of their points is left out.
double Gap(const Sample& a, const Sample& b) {
  Values gaps;
  ForEachBit(a.points & b.points, [&](int i) { gaps.push_back(std::abs(a.values[i] - b.values[i])); });
  return gaps.size() < kLeastPoints ? INFINITY : Ranked(gaps, gaps.size() - 1 - gaps.size() / 16);
}

// Whether Gap(a, b) is at most `tolerance`. It gives up early on samples that are unrelated.
bool Within(const Sample& a, const Sample& b, double tolerance) {
  const int count = std::popcount(a.points & b.points);
  int misses = count / 16;
  for (uint64_t bits = a.points & b.points; bits != 0 && misses >= 0; bits &= bits - 1) {
    const int i = std::countr_zero(bits);
    if (std::abs(a.values[i] - b.values[i]) > tolerance) --misses;
  }
  return count >= kLeastPoints && misses >= 0;
}

// The gap within which another sample is a match: half a standard deviation, and less for few points. Zero
// for one that says too little, as a constant tensor or a mask does.
double Tolerance(const Sample& sample) {
  Values values;
  ForEachBit(sample.points, [&](int i) { values.push_back(sample.values[i]); });
  std::ranges::sort(values);
  size_t distinct = 0;
  for (size_t i = 0; i < values.size(); ++i) distinct += i == 0 || values[i] != values[i - 1] ? 1 : 0;
  if (values.size() < kLeastPoints || 2 * distinct <= values.size()) return 0;
  const float median = values[values.size() / 2];
  for (float& value : values) value = std::abs(value - median);
  return 0.75 * Ranked(values, values.size() / 2) * static_cast<double>(values.size()) / Sample::kPoints;
}

// `to` gives each point's new place.
template <typename To>
Sample Rearranged(const Sample& sample, To to) {
  Sample moved;
  ForEachBit(sample.points, [&](int i) {
    moved.points |= uint64_t{1} << to(i);
    moved.values[to(i)] = sample.values[i];
  });
  return moved;
}

Sample Mirrored(const Sample& sample) {
  return Rearranged(sample, [](int i) { return i % kSide * kSide + i / kSide; });
}

// Moves each row of the grid to where it is most like `right`. Empty unless that only reorders the rows.
Sample Reordered(const Sample& sample, const Sample& right) {
  if ((sample.points & right.points) != UINT64_MAX) return {};
  std::array<int, kSide> places{};
  for (int row = 0; row < kSide; ++row) {
    std::array<double, kSide> gaps{};
    for (int i = 0; i < Sample::kPoints; ++i)
      gaps[i / kSide] += std::abs(sample.values[row * kSide + i % kSide] - right.values[i]);
    places[row] = static_cast<int>(std::ranges::min_element(gaps) - gaps.begin());
  }
  const Sample moved = Rearranged(sample, [&](int i) { return places[i / kSide] * kSide + i % kSide; });
  return moved.points == UINT64_MAX ? moved : Sample();
}

// Visits each finite value with its shard, tensor and point, and its place in the untrusted message.
// `tensor_of` gives the tensor of a shard's number, if it has one.
template <typename TensorOf, typename Visit>
void ForEachValue(size_t shards, const pb::Samples& message, TensorOf tensor_of, Visit visit) {
  int next = 0;
  for (int i = 0; i < std::min(message.shards_size(), message.points_size()); ++i) {
    int at = std::exchange(next, next + std::popcount(message.points(i)));
    if (next > message.values_size() || message.shards(i) >= shards) return;
    const auto tensor = tensor_of(message.shards(i));
    if (!tensor) continue;
    ForEachBit(message.points(i), [&](int point) {
      if (std::isfinite(message.values(at))) visit(message.shards(i), *tensor, point, at);
      ++at;
    });
  }
}

// What a replica holds under one of the trainer's names.
struct EngineTensor {
  size_t tensor;
  const std::string* name;
  Sample sample;
  Sample transposed;
  double tolerance = 0;
  double gap = 0;  // From the trainer's.
};

// Those that are not clearly in place, the least like the trainer's first.
std::vector<EngineTensor> Doubtful(const std::map<size_t, EngineTensor>& held,
                                   const std::vector<Sample>& trainer) {
  std::vector<EngineTensor> doubtful;
  for (const auto& [tensor, found] : held) {
    EngineTensor own = found;
    own.tolerance = Tolerance(own.sample);
    own.gap = Gap(own.sample, trainer[tensor]);
    if (std::isfinite(own.gap) && own.gap > kInPlace * own.tolerance) doubtful.push_back(own);
  }
  std::ranges::stable_sort(doubtful, {}, [](const EngineTensor& own) { return own.tolerance / own.gap; });
  return doubtful;
}

// Whether `sample`, taken from the engine's tensor `own`, matches the trainer's sample `other`, whose values
// belong in the engine's tensor `place`.
bool Shows(const Sample& sample, const EngineTensor& own, const Sample& other, const EngineTensor& place) {
  // A tensor that is also where it belongs was only copied, as an embedding is to an untied head.
  return own.tolerance > 0 && Within(sample, other, own.tolerance) &&
         std::min(own.gap, place.gap) > kCloser * Gap(sample, other);
}

// Tensors that hold one another's values, each with whose it holds. A wrong layout only exchanges names, so
// it makes rings. Two models drawn from one random sequence, at different offsets, make open
// chains.
std::map<const EngineTensor*, const EngineTensor*> FindExchanged(const std::vector<EngineTensor>& doubtful,
                                                                 const Counterparts& trainer,
                                                                 const std::vector<Sample>& samples) {
  std::map<Dims, std::vector<const EngineTensor*>> by_shape;
  for (const EngineTensor& own : doubtful) by_shape[trainer.tensor(own.tensor).shape].push_back(&own);
  std::map<const EngineTensor*, const EngineTensor*> exchanged;
  std::set<const EngineTensor*> tried;
  int64_t pairs = 0;
  for (const EngineTensor& first : doubtful) {
    const std::vector<const EngineTensor*>& places = by_shape[trainer.tensor(first.tensor).shape];
    std::map<const EngineTensor*, const EngineTensor*> chain;
    const EngineTensor* own = &first;
    while (own != nullptr && pairs < kMostPairs && tried.insert(own).second) {
      pairs += std::ssize(places);
      const auto place = std::ranges::find_if(places, [&](const EngineTensor* place) {
        return Shows(own->sample, *own, samples[place->tensor], *place);
      });
      const EngineTensor* next = place == places.end() ? nullptr : *place;
      chain[own] = next;
      own = next;
    }
    while (chain.contains(own) && exchanged.try_emplace(own, chain[own]).second) own = chain[own];
  }
  return exchanged;
}

}  // namespace

OutputSalts SaltsOf(const pb::SourcePlan& plan) {
  OutputSalts salts;
  for (const pb::Shard& shard : plan.quantized().shards()) salts.push_back(shard.family());
  return salts;
}

TrainerSamples::TrainerSamples(const TrainerPlan& trainer, const Layouts& layouts,
                               const std::vector<OutputSalts>& outputs,
                               const std::vector<const pb::Samples*>& messages)
    : trainer_(trainer) {
  std::vector<std::vector<std::optional<uint64_t>>> salts;  // By rank and shard.
  salts.reserve(layouts.size());
  for (const auto& layout : layouts) salts.emplace_back(layout->shards.size());
  for (const CanonicalTensor& tensor : trainer.tensors) {
    for (const auto& [rank, shard] : tensor.holders) salts[rank][shard] = tensor.salt;
  }
  for (size_t rank = 0; rank < messages.size(); ++rank) {
    const pb::Samples& message = *messages[rank];
    std::vector<std::optional<uint64_t>>& own = salts[rank];
    if (rank < outputs.size()) own.insert(own.end(), outputs[rank].begin(), outputs[rank].end());
    const auto salt_of = [&](uint32_t shard) { return own[shard]; };
    ForEachValue(own.size(), message, salt_of, [&](uint32_t, uint64_t salt, int point, int at) {
      Sample& sample = samples_[salt];
      sample.points |= uint64_t{1} << point;
      sample.values[point] = message.values(at);
    });
  }
}

std::string TrainerSamples::FindMisplaced(const ReplicaPlan& replica,
                                          const std::vector<const pb::Samples*>& messages,
                                          const std::vector<std::string>& skip) const {
  std::vector<Sample> samples(replica.counterparts.tensors());
  for (size_t tensor = 0; tensor < samples.size(); ++tensor) {
    const auto found = samples_.find(replica.counterparts.tensor(tensor).salt);
    if (found != samples_.end()) samples[tensor] = found->second;
  }
  std::map<size_t, EngineTensor> held;
  for (size_t rank = 0; rank < messages.size(); ++rank) {
    const pb::Samples& message = *messages[rank];
    if (message.transposed_size() != message.values_size()) continue;
    const Layout& layout = *replica.layouts[rank];
    const auto add = [&](uint32_t number, size_t tensor, int point, int at) {
      const Shard& shard = layout.shards[number];
      if (IsLoaders(trainer_, shard)) return;
      EngineTensor& own = held.try_emplace(tensor, EngineTensor{tensor, &shard.name}).first->second;
      const uint64_t bit = uint64_t{1} << point;
      const float right = samples[tensor].values[point];
      // Of several ranks' copies, the worst counts.
      if ((own.sample.points & bit) != 0 &&
          std::abs(own.sample.values[point] - right) >= std::abs(message.values(at) - right))
        return;
      own.sample.points |= bit;
      own.sample.values[point] = message.values(at);
      if (std::isfinite(message.transposed(at))) own.transposed.points |= bit;
      own.transposed.values[point] = message.transposed(at);
    };
    const auto tensor_of = [&](uint32_t shard) {
      return replica.counterparts.SourceOf(layout.shards[shard]);
    };
    ForEachValue(layout.shards.size(), message, tensor_of, add);
  }
  std::erase_if(held, [&](const auto& entry) { return MatchesAny(skip, *entry.second.name); });

  const std::vector<EngineTensor> doubtful = Doubtful(held, samples);
  std::map<size_t, std::string> findings;
  for (const auto& [own, other] : FindExchanged(doubtful, replica.counterparts, samples))
    findings[own->tensor] = absl::StrCat(*other->name, " in the memory of ", *own->name);
  for (const EngineTensor& own : doubtful) {
    const Sample& right = samples[own.tensor];
    if (Shows(own.transposed, own, right, own) || Shows(Mirrored(own.sample), own, right, own)) {
      findings[own.tensor] = *own.name + " transposed";
    } else if (Shows(Reordered(own.sample, right), own, right, own) ||
               Shows(Mirrored(Reordered(Mirrored(own.sample), Mirrored(right))), own, right, own)) {
      findings[own.tensor] = *own.name + " with its parts in another order";
    }
  }
  std::vector<std::string> clauses;
  clauses.reserve(findings.size());
  for (auto& [tensor, finding] : findings) clauses.push_back(std::move(finding));
  return clauses.empty() ? "" : Listed(clauses);
}

}  // namespace weightsync::plan
