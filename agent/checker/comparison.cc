#include "agent/checker/comparison.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "agent/checker/scramble.h"
#include "agent/kernels/elements.h"
#include "common/status.h"

namespace weightsync {
namespace {

// Over the chunks of one entry that differ.
struct Evidence {
  void Add(const Evidence& other) {
    count += other.count;
    scrambled += other.scrambled;
    first = std::min(first, other.first);
    max_error = std::max(max_error, other.max_error);
    error_sum += other.error_sum;
    fingerprint_change += other.fingerprint_change;
    transposed[0] &= other.transposed[0];
    transposed[1] &= other.transposed[1];
  }

  int64_t count = 0;
  int64_t scrambled = 0;
  int64_t first = INT64_MAX;
  double max_error = 0;
  double error_sum = 0;
  uint64_t fingerprint_change = 0;
  // A matrix that is not square can be mistaken for its transpose in two ways.
  bool transposed[2] = {true, true};
};

// Alike for all tensors, so that the contents of two can be matched.
uint64_t UnsaltedFingerprint(const HostKernels& kernels, const std::byte* data, int width, const Box& box) {
  return kernels.Fingerprint(ConstView::Dense(data, width, box.extent), box.offset, 0);
}

uint64_t UnsaltedFingerprint(const HostKernels& kernels, const Snapshot::Entry& entry) {
  const Shard& shard = entry.subject.shard();
  const int width = shard.dtype.width;
  uint64_t sum = 0;
  for (const Box& box : Chunks(shard))
    sum += UnsaltedFingerprint(kernels, entry.data + FlatIndex(box.offset, shard.box.extent) * width, width,
                               box);
  return sum;
}

// Whether `now`, read as matrices of `rows` by `columns`, holds the transposes of the snapshot's.
template <typename T>
bool IsTransposed(const Snapshot::Chunk& chunk, const std::byte* now, int64_t rows, int64_t columns) {
  for (int64_t i = 0, count = chunk.box.elements(); i < count; ++i) {
    const int64_t within = (chunk.first + i) % (rows * columns);
    const int64_t mirrored = chunk.first + i - within + within % columns * rows + within / columns;
    if (LoadElement<T>(now, i) != LoadElement<T>(chunk.entry.data, mirrored)) return false;
  }
  return true;
}

template <typename T>
Evidence Examine(const Snapshot::Chunk& chunk, const std::byte* now, const HostKernels& kernels) {
  const Shard& shard = chunk.entry.subject.shard();
  const Scrambler scrambler(shard);
  const std::byte* const before = chunk.data();
  Evidence evidence;
  for (int64_t i = 0, count = chunk.box.elements(); i < count; ++i) {
    const T is = LoadElement<T>(now, i);
    const T was = LoadElement<T>(before, i);
    if (is == was) continue;
    if (evidence.count++ == 0) evidence.first = chunk.first + i;
    evidence.scrambled += is == static_cast<T>(scrambler.Bits(chunk.first + i, was)) ? 1 : 0;
    const double gap = std::abs(scrambler.format().Value(is) - scrambler.format().Value(was));
    const double error = std::isnan(gap) ? INFINITY : gap;
    evidence.max_error = std::max(evidence.max_error, error);
    evidence.error_sum += error;
  }
  evidence.fingerprint_change = UnsaltedFingerprint(kernels, now, sizeof(T), chunk.box) -
                                UnsaltedFingerprint(kernels, before, sizeof(T), chunk.box);
  const Dims& extent = shard.box.extent;
  const int64_t rows = extent.size() > 1 ? extent[extent.size() - 2] : 1;
  evidence.transposed[0] = IsTransposed<T>(chunk, now, rows, extent.back());
  evidence.transposed[1] = IsTransposed<T>(chunk, now, extent.back(), rows);
  return evidence;
}

pb::Mismatch Summarise(const Subject& subject, const Evidence& evidence) {
  const Shard& shard = subject.shard();
  pb::Mismatch mismatch;
  mismatch.set_tensor(shard.name);
  mismatch.set_count(evidence.count);
  mismatch.set_elements(shard.box.elements());
  if (const Dims index = shard.box.IndexOf(evidence.first); !shard.Is(pb::Shard::SCALAR))
    mismatch.mutable_first_index()->Assign(index.begin(), index.end());
  mismatch.set_max_error(evidence.max_error);
  mismatch.set_mean_error(evidence.error_sum / static_cast<double>(evidence.count));
  // One flipped low bit in an integer looks like the scramble, so there it takes most of the tensor.
  const int64_t sample = Scrambler(shard).format().is_float() ? evidence.count : shard.box.elements();
  if (subject.scramble && 2 * evidence.scrambled > sample) {
    mismatch.set_cause(pb::Mismatch::SCRAMBLED);
  } else if (evidence.transposed[0] || evidence.transposed[1]) {
    mismatch.set_cause(pb::Mismatch::TRANSPOSED);
  }
  return mismatch;
}

// `before` and `after` have each difference's fingerprints. One tensor that holds what another did may be
// chance, as between two that were all zero, so the other must have been displaced too.
void MarkSwaps(std::vector<Difference>& differences, const std::vector<uint64_t>& before,
               const std::vector<uint64_t>& after) {
  absl::flat_hash_map<uint64_t, size_t> held_by;
  for (size_t i = 0; i < before.size(); ++i) held_by.try_emplace(before[i], i);
  for (size_t i = 0; i < after.size(); ++i) {
    const auto other = held_by.find(after[i]);
    if (other == held_by.end() || other->second == i || !held_by.contains(after[other->second])) continue;
    const Shard& shard = differences[other->second].subject->shard();
    pb::Mismatch& mismatch = differences[i].mismatch;
    mismatch.set_cause(pb::Mismatch::SWAPPED);
    mismatch.set_swapped_with(shard.name == mismatch.tensor() ? shard.name + ToString(shard.box)
                                                              : shard.name);
  }
}

}  // namespace

absl::StatusOr<std::vector<Difference>> Compare(const Snapshot& snapshot, const Inventory& now,
                                                const HostKernels& kernels, const std::shared_ptr<Pump>& pump,
                                                const Wait& wait) {
  absl::Mutex mutex;
  std::map<const Snapshot::Entry*, Evidence> found;
  const Snapshot::Places places = snapshot.Locate(now);
  const auto compare = [&](const Snapshot::Chunk& chunk, const Contents& contents) {
    if (kernels.Equal(contents.view, chunk.view())) return absl::OkStatus();
    const Evidence evidence = WithElementType(
        chunk.width(), [&]<typename T>(T) { return Examine<T>(chunk, contents.view.data, kernels); });
    absl::MutexLock lock(&mutex);
    found[&chunk.entry].Add(evidence);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(Snapshot::Stream(places, pump, wait, [&](const Snapshot::Chunk& chunk, Region region) {
    return Step::Read(std::move(region), std::nullopt,
                      [&compare, chunk](const Contents& contents) { return compare(chunk, contents); });
  }));

  std::vector<Difference> differences;
  std::vector<uint64_t> before;
  std::vector<uint64_t> after;
  for (const auto& [entry, evidence] : found) {
    differences.push_back({&entry->subject, Summarise(entry->subject, evidence)});
    before.push_back(UnsaltedFingerprint(kernels, *entry));
    after.push_back(before.back() + evidence.fingerprint_change);
  }
  MarkSwaps(differences, before, after);

  absl::flat_hash_set<const Snapshot::Entry*> present;
  for (const auto& [entry, number] : places) present.insert(entry);
  for (const Snapshot::Entry& entry : snapshot.entries()) {
    const Shard& shard = entry.subject.shard();
    if (present.contains(&entry) || std::ranges::binary_search(now.skipped, shard.name)) continue;
    pb::Mismatch& mismatch = differences.emplace_back(Difference{&entry.subject}).mismatch;
    mismatch.set_tensor(shard.name);
    mismatch.set_count(shard.box.elements());
    mismatch.set_elements(shard.box.elements());
    mismatch.set_cause(pb::Mismatch::GONE);
  }
  std::stable_partition(differences.begin(), differences.end(), [](const Difference& difference) {
    return difference.mismatch.cause() != pb::Mismatch::UNKNOWN;
  });
  return differences;
}

}  // namespace weightsync
