#include "agent/checker/findings.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/text.h"

namespace weightsync {
namespace {

constexpr size_t kLinesShown = 8;

std::string Line(const pb::Mismatch& mismatch) {
  if (mismatch.cause() == pb::Mismatch::GONE) return "it is gone, or has another shape or dtype";
  const std::string cause = mismatch.cause() == pb::Mismatch::SCRAMBLED ? "still scrambled, so never synced; "
                            : mismatch.cause() == pb::Mismatch::TRANSPOSED ? "transposed; "
                            : mismatch.cause() == pb::Mismatch::SWAPPED
                                ? "swapped with " + mismatch.swapped_with() + "; "
                                : "";
  return absl::StrFormat("%s%d of %s, first at [%s], max error %.6g, mean error %.6g", cause,
                         mismatch.count(), Counted(mismatch.elements(), "element"),
                         absl::StrJoin(mismatch.first_index(), ", "), mismatch.max_error(),
                         mismatch.mean_error());
}

}  // namespace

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

  const auto any = [&](pb::Mismatch::Cause cause, bool synced) {
    return std::ranges::any_of(differences, [&](const Difference& difference) {
      return difference.mismatch.cause() == cause && difference.subject->synced == synced;
    });
  };
  if (any(pb::Mismatch::SWAPPED, true) || any(pb::Mismatch::TRANSPOSED, true))
    absl::StrAppend(&text, "\nCheck which memory each of these names is registered with, on both sides.");
  if (any(pb::Mismatch::SCRAMBLED, false)) {
    absl::StrAppend(&text, "\nNo sync carries a non-persistent buffer. Refresh it in after_update or, if it ",
                    "never changes, add it to spec.checker.skip.");
  }
  return text;
}

}  // namespace weightsync
