#include "agent/publish/screen.h"

#include <cmath>
#include <cstring>

#include "agent/kernels/numbers.h"

namespace weightsync::publish {
namespace {

// Masks are often filled with minus this, or the dtype's lowest number, in place of minus infinity.
constexpr double kMaskSize = 1e9;

uint64_t TensorKey(const StoredBlock& block) { return plan::HashText(block.dtype.name, block.salt); }

}  // namespace

bool ScreenHistory::Admit(const StoredBlock& block, Kind kind) {
  const uint64_t key = TensorKey(block);
  absl::MutexLock lock(&mutex_);
  if (!committed_.contains(key)) admitted_.emplace(key, kind);
  return admitted_.contains({key, kind});
}

void ScreenHistory::NoteCommitted(const std::shared_ptr<const store::BlockSet>& blocks) {
  absl::MutexLock lock(&mutex_);
  if (std::exchange(noted_, blocks).lock() == blocks) return;
  for (const StoredBlock& block : blocks->blocks) committed_.insert(TensorKey(block));
}

void ScreenHistory::Clear() {
  absl::MutexLock lock(&mutex_);
  noted_.reset();
  committed_.clear();
  admitted_.clear();
}

bool Screen::Suspects(const StoredBlock& block, uint64_t id, const Contents& contents) {
  if (!contents.non_finite || manifests_.Fingerprint(screened_, id) == contents.fingerprint) return false;
  absl::MutexLock lock(&mutex_);
  suspects_.insert(&block);
  return true;
}

absl::Status Screen::Judge(Pass& pass) {
  mutex_.Lock();
  const std::set<const StoredBlock*> suspects = std::exchange(suspects_, {});
  mutex_.Unlock();
  for (const StoredBlock* block : suspects) {
    for (const Box& box : Cut(block->box, kBlockBytes / memory_.layout->shards[block->shard].dtype.width)) {
      ASSIGN_OR_RETURN(window::Region region, memory_.RegionOf(block->shard, box));
      RETURN_IF_ERROR(
          pass.Add(Step::Read(std::move(region), std::nullopt, [this, block, box](const Contents& read) {
            return Examine(*block, box, read.view);
          })));
    }
    // The error is of the first block, whichever thread is quicker.
    if (block == *suspects.begin()) RETURN_IF_ERROR(pass.Drain(0));
  }
  return pass.Drain(0);
}

absl::Status Screen::Examine(const StoredBlock& block, const Box& box, const ConstView& contents) const {
  const Shard& shard = memory_.layout->shards[block.shard];
  // Four-bit weights may be packed in a float dtype, and then look like any number. Their scales are vectors.
  if (shard.Is(pb::Shard::QUANTIZED) && shard.shape.size() > 1) return absl::OkStatus();
  const kernels::NumberFormat format = kernels::NumberFormat::OfParts(shard.dtype.name, shard.dtype.width);
  const double limit = block.dtype == shard.dtype
                           ? INFINITY
                           : kernels::NumberFormat::Of(block.dtype.name, block.dtype.width).LeastOverflow();
  const int parts = shard.dtype.width / format.width;
  bool admitted[2] = {};  // By ScreenHistory::Kind.
  for (int64_t i = 0, count = box.elements() * parts; i < count; ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, contents.data + i * format.width, format.width);
    const bool finite = format.IsFinite(bits);
    if (finite && (limit == INFINITY || std::abs(format.Value(bits)) < limit)) continue;
    const double value = finite ? format.Value(bits) : 0;
    const bool infinite =
        format.IsInfinity(bits) || value <= -kMaskSize || (!block.parameter && value >= kMaskSize);
    if (infinite && !block.parameter) continue;
    // A buffer may be a placeholder, and a parameter a mask.
    const bool may_be_meant =
        block.parameter ? infinite && screening_ == pb::PublishPlan::SCREEN_NEW : !finite;
    const auto kind = infinite ? ScreenHistory::Kind::kInfinity : ScreenHistory::Kind::kNan;
    if (bool& known = admitted[static_cast<int>(kind)];
        may_be_meant && (known || history_.Admit(block, kind))) {
      known = true;
      continue;
    }
    const std::string cause =
        may_be_meant ? absl::StrCat("that tensor had no ", infinite ? "infinity" : "NaN", " before")
        : finite     ? absl::StrCat(value, " overflows")
        : infinite   ? "it is an infinity, and spec.checker.rejectNonFinite is true"
                     : "it is a NaN";
    return CheckError(memory_.name, " holds a NaN or an infinity in ", shard.name,
                      ToString(box.IndexOf(i / parts)), ", as ", block.dtype.name, ": ", cause,
                      ". The version was not committed, and engines keep theirs. ",
                      infinite ? "If it is a mask, publish a module in which it is a buffer, or set"
                               : "If the value is meant, set",
                      " spec.checker.rejectNonFinite to false.");
  }
  return absl::OkStatus();
}

}  // namespace weightsync::publish
