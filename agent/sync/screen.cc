#include "agent/sync/screen.h"

#include <cmath>
#include <cstring>

#include "agent/kernels/numbers.h"

namespace weightsync {
namespace {

// Masks are often filled with a number like this one, or the dtype's lowest, in place of minus infinity.
constexpr double kMaskValue = -1e9;

}  // namespace

bool InfinityTables::Admit(uint64_t salt, bool first_sight) {
  absl::MutexLock lock(&mutex_);
  if (first_sight) salts_.insert(salt);
  return salts_.contains(salt);
}

bool Screen::Suspects(const StoredBlock& block, const Contents& contents) {
  if (!contents.non_finite) return false;
  absl::MutexLock lock(&mutex_);
  suspects_.insert(&block);
  return true;
}

absl::Status Screen::Judge(Pass& pass) {
  mutex_.Lock();
  const std::set<const StoredBlock*> suspects = std::exchange(suspects_, {});
  mutex_.Unlock();
  for (const StoredBlock* block : suspects) {
    for (const Box& box : Cut(block->box, kBlockBytes / port_.layout->shards[block->shard].dtype.width)) {
      absl::StatusOr<Region> region = port_.RegionOf(block->shard, box);
      if (!region.ok()) return region.status();
      RETURN_IF_ERROR(
          pass.Add(Step::Read(*std::move(region), std::nullopt, [this, block, box](const Contents& read) {
            return Examine(*block, box, read.view);
          })));
    }
    // The error is of the first block, whichever thread is quicker.
    if (block == *suspects.begin()) RETURN_IF_ERROR(pass.Drain(0));
  }
  return pass.Drain(0);
}

absl::Status Screen::Examine(const StoredBlock& block, const Box& box, const ConstView& contents) const {
  const Shard& shard = port_.layout->shards[block.shard];
  const NumberFormat format = NumberFormat::OfParts(shard.dtype.name, shard.dtype.width);
  const double limit = block.dtype == shard.dtype
                           ? INFINITY
                           : NumberFormat::Of(block.dtype.name, block.dtype.width).LeastOverflow();
  const int parts = shard.dtype.width / format.width;
  bool admitted = false;
  for (int64_t i = 0, count = box.elements() * parts; i < count; ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, contents.data + i * format.width, format.width);
    const bool finite = format.IsFinite(bits);
    if (finite && (limit == INFINITY || std::abs(format.Value(bits)) < limit)) continue;
    const bool masks = finite ? format.Value(bits) <= kMaskValue : format.IsInfinity(bits);
    const bool may_be_meant = masks && screening_ == pb::SCREEN_NEW;
    if (may_be_meant && !admitted)
      admitted = tables_.Admit(block.salt, !journal_.Fingerprint(screened_, block.key));
    if (may_be_meant && admitted) continue;
    const std::string cause = may_be_meant ? "that tensor had no infinity before"
                              : finite     ? absl::StrCat(format.Value(bits), " overflows")
                              : masks      ? "it is an infinity, and spec.checker.rejectNonFinite is true"
                                           : "it is a NaN";
    return CheckError(port_.name, " holds a NaN or an infinity in ", shard.name,
                      ToString(box.IndexOf(i / parts)), ", as ", block.dtype.name, ": ", cause,
                      ". The version was not committed, and engines keep theirs. If the value is meant, make "
                      "the tensor a buffer, or set spec.checker.rejectNonFinite to false.");
  }
  return absl::OkStatus();
}

}  // namespace weightsync
