#include "agent/audit/comparison.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "agent/audit/scramble.h"
#include "agent/kernels/elements.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::audit {
namespace {

using pb::Mismatch;

// Summed over the chunks of one entry that differ.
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

// Without a salt, two tensors with equal contents have equal fingerprints.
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
    if (kernels::LoadElement<T>(now, i) != kernels::LoadElement<T>(chunk.entry.data, mirrored)) return false;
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
    const T is = kernels::LoadElement<T>(now, i);
    const T was = kernels::LoadElement<T>(before, i);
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

Mismatch Summarise(const Subject& subject, const Evidence& evidence) {
  const Shard& shard = subject.shard();
  Mismatch mismatch;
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
    mismatch.set_cause(Mismatch::SCRAMBLED);
  } else if (evidence.transposed[0] || evidence.transposed[1]) {
    mismatch.set_cause(Mismatch::TRANSPOSED);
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
    Mismatch& mismatch = differences[i].mismatch;
    mismatch.set_cause(Mismatch::SWAPPED);
    mismatch.set_swapped_with(shard.name == mismatch.tensor() ? shard.name + ToString(shard.box)
                                                              : shard.name);
  }
}

constexpr size_t kLinesShown = 8;

std::string Line(const Mismatch& mismatch) {
  if (mismatch.cause() == Mismatch::GONE) return "it is gone, or has another shape or dtype";
  const std::string cause = mismatch.cause() == Mismatch::SCRAMBLED    ? "still scrambled, so never synced; "
                            : mismatch.cause() == Mismatch::TRANSPOSED ? "transposed; "
                            : mismatch.cause() == Mismatch::SWAPPED
                                ? "swapped with " + mismatch.swapped_with() + "; "
                                : "";
  return absl::StrFormat("%s%d of %s, first at [%s], max error %.6g, mean error %.6g", cause,
                         mismatch.count(), Counted(mismatch.elements(), "element"),
                         absl::StrJoin(mismatch.first_index(), ", "), mismatch.max_error(),
                         mismatch.mean_error());
}

}  // namespace

absl::StatusOr<std::vector<Difference>> Compare(const Snapshot& snapshot, const Inventory& now,
                                                const HostKernels& kernels,
                                                const std::shared_ptr<window::Pump>& pump, const Wait& wait) {
  absl::Mutex mutex;
  std::map<const Snapshot::Entry*, Evidence> found;
  const Snapshot::Places places = snapshot.Locate(now);
  const auto read_and_compare = [&](const Snapshot::Chunk& chunk, window::Region region) {
    return Step::Read(std::move(region), std::nullopt, [&, chunk](const Contents& contents) {
      if (kernels.Equal(contents.view, chunk.view())) return absl::OkStatus();
      const Evidence evidence = kernels::WithElementType(
          chunk.width(), [&]<typename T>(T) { return Examine<T>(chunk, contents.view.data, kernels); });
      absl::MutexLock lock(&mutex);
      found[&chunk.entry].Add(evidence);
      return absl::OkStatus();
    });
  };
  RETURN_IF_ERROR(Snapshot::Stream(places, pump, wait, read_and_compare));

  std::vector<Difference> differences;
  std::vector<uint64_t> before;
  std::vector<uint64_t> after;
  for (const auto& [entry, evidence] : found) {
    differences.push_back({&entry->subject, Summarise(entry->subject, evidence)});
    before.push_back(UnsaltedFingerprint(kernels, *entry));
    after.push_back(before.back() + evidence.fingerprint_change);
  }
  MarkSwaps(differences, before, after);

  const absl::flat_hash_map<const Snapshot::Entry*, uint32_t> present(places.begin(), places.end());
  for (const Snapshot::Entry& entry : snapshot.entries()) {
    const Shard& shard = entry.subject.shard();
    if (present.contains(&entry) || std::ranges::binary_search(now.skipped, shard.name)) continue;
    Mismatch& mismatch = differences.emplace_back(Difference{&entry.subject}).mismatch;
    mismatch.set_tensor(shard.name);
    mismatch.set_count(shard.box.elements());
    mismatch.set_elements(shard.box.elements());
    mismatch.set_cause(Mismatch::GONE);
  }
  std::stable_partition(differences.begin(), differences.end(), [](const Difference& difference) {
    return difference.mismatch.cause() != Mismatch::UNKNOWN;
  });
  return differences;
}

pb::CheckReport CoverageReport(const Snapshot& snapshot, const Inventory& inventory) {
  pb::CheckReport report;
  report.set_tensors(std::ssize(snapshot.entries()));
  report.set_bytes(snapshot.bytes());
  report.mutable_skipped()->Assign(inventory.skipped.begin(), inventory.skipped.end());
  // A buffer may have been made since the snapshot, as a cache is at its first use.
  for (const Subject& subject : inventory.subjects) {
    if (snapshot.Find(subject.shard()) == nullptr) report.add_skipped(subject.shard().name);
  }
  return report;
}

std::string DescribeDifferences(const std::vector<Difference>& differences, const std::string& what) {
  std::string text = absl::StrCat(Counted(std::ssize(differences), "tensor"),
                                  differences.size() == 1 ? " differs from " : " differ from ", what, ":");
  for (size_t i = 0; i < std::min(differences.size(), kLinesShown); ++i)
    absl::StrAppend(&text, "\n  ", differences[i].mismatch.tensor(), ": ", Line(differences[i].mismatch));
  if (differences.size() > kLinesShown)
    absl::StrAppend(&text, "\n  and ", differences.size() - kLinesShown, " more");

  const auto any = [&](Mismatch::Cause cause, bool synced) {
    return std::ranges::any_of(differences, [&](const Difference& difference) {
      return difference.mismatch.cause() == cause && difference.subject->synced == synced;
    });
  };
  if (any(Mismatch::SWAPPED, true) || any(Mismatch::TRANSPOSED, true))
    absl::StrAppend(&text, "\nCheck which memory each of these names is registered with, on both sides.");
  if (any(Mismatch::SCRAMBLED, false)) {
    absl::StrAppend(&text, "\nNo sync carries a non-persistent buffer. Refresh it in after_update or, if it ",
                    "never changes, add it to spec.checker.skip.");
  }
  return text;
}

}  // namespace weightsync::audit
