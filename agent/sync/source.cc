#include "agent/sync/source.h"

#include "agent/delta/frame.h"
#include "agent/kernels/numbers.h"

namespace weightsync {
namespace {

// A lagging replica's deltas may take this fraction of the store's size.
constexpr int64_t kDeltaShare = 4;

absl::Status CheckFinite(const StoredBlock& block, const std::byte* slot, const Port& port) {
  const std::optional<int64_t> found = FindNonFinite(block.ViewOf(slot, block.box), block.dtype.name);
  if (!found) return absl::OkStatus();
  return CheckError(port.name, " holds a NaN or an infinity in ", port.layout->shards[block.shard].name,
                    ToString(block.box.IndexOf(*found)), ", as ", block.dtype.name,
                    ", and spec.checker.rejectNonFinite is set. The version was not committed.");
}

}  // namespace

struct Source::Totals {
  std::atomic<int64_t> changed = 0;
  std::atomic<int64_t> wire_bytes = 0;
  std::atomic<int64_t> undiffed = 0;
  std::atomic<bool> base_changed = false;
  absl::Mutex mutex;
  absl::Status refusal ABSL_GUARDED_BY(mutex);
};

void Source::Open(const pb::OpenVersion& open) {
  writable_ = opened_ = open.version();
  needed_ = true;
  {
    absl::MutexLock lock(&mutex_);
    attempt_ = Attempt();  // Its blocks may be the last hold on memory that the new plan needs.
  }
  Store& store = holdings_.store;
  if (open.replanned()) plan_status_ = store.Replan(open.plans());
  Attempt attempt{open.version(), committed_, open.diff(), open.reject_non_finite(), store.blocks()};
  holdings_.deltas.SetCapacity(attempt.blocks->bytes / kDeltaShare);
  holdings_.journal.Open(open.version());

  if (!open.stage_base()) store.ReleaseBase();
  if (open.keep() == pb::OpenVersion::NOTHING) {
    store.Release();
  } else {
    const Tag tag = open.keep() == pb::OpenVersion::STORE ? Tag::kStore : Tag::kStaging;
    attempt.unkept = std::string(store.Reserve(tag).message());
  }
  if (open.stage_base()) attempt.base_unkept = std::string(store.StageBase().message());
  absl::MutexLock lock(&mutex_);
  attempt_ = plan_status_.ok() ? absl::StatusOr<Attempt>(std::move(attempt)) : plan_status_;
}

void Source::Retain(const pb::Retain& retain) {
  committed_ = retain.committed();
  const bool idle = writable_ <= retain.closed();
  if (idle) writable_ = 0;
  std::vector<uint64_t> versions(retain.pinned().begin(), retain.pinned().end());
  holdings_.store.Pin(versions);
  versions.push_back(committed_);
  holdings_.journal.CloseThrough(retain.closed());
  holdings_.journal.Trim(retain.floor(), versions);
  holdings_.deltas.DropThrough(retain.floor());

  // The second case is a trainer that has moved to other nodes.
  const bool superseded = committed_ > opened_ && retain.floor() >= committed_;
  if (superseded) needed_ = false;
  if (idle && retain.delivered() && (holdings_.store.tag() == Tag::kStaging || superseded))
    holdings_.store.Release();
  if (idle && (!retain.base_wanted() || superseded)) holdings_.store.ReleaseBase();
}

void Source::Release() {
  needed_ = false;
  holdings_.store.Release();
  holdings_.store.ReleaseBase();
  holdings_.deltas.DropThrough(UINT64_MAX);
  holdings_.journal.Trim(UINT64_MAX, {});
}

absl::StatusOr<Published> Source::Publish(uint64_t member, const Port& port, uint64_t version,
                                          uint64_t base_as_of, const Wait& wait) {
  const absl::StatusOr<Attempt> attempt = [this] {
    absl::MutexLock lock(&mutex_);
    return attempt_;
  }();
  if (!attempt.ok()) return attempt.status();
  if (attempt->version != version) return Unavailable("version ", version, " was aborted.");

  Published published;
  Totals totals;
  const bool base_stands = base_as_of != 0 && base_as_of == attempt->previous;
  int64_t frozen = 0;
  Pass pass(port.pump, wait);
  for (const StoredBlock& block : attempt->blocks->blocks) {
    if (block.member != member || (block.frozen && base_stands && CarryOver(*attempt, block))) continue;
    absl::StatusOr<Region> region = port.RegionOf(block.shard, block.box, &block.dtype);
    if (!region.ok()) return region.status();
    RETURN_IF_ERROR(pass.Add({pb::Batch::FILL, *std::move(region), 0, [&](const std::byte* slot) {
                                if (attempt->reject_non_finite && block.parameter)
                                  RETURN_IF_ERROR(CheckFinite(block, slot, port));
                                return Absorb(*attempt, block, slot, totals);
                              }}));
    frozen += block.frozen ? block.box.elements() : 0;
    published.elements += block.box.elements();
  }
  RETURN_IF_ERROR(pass.Finish());

  published.done.set_unkept(attempt->unkept);
  published.done.set_diffed(published.elements - frozen - totals.undiffed);
  published.done.set_base_unkept(attempt->base_unkept);
  published.done.set_base_changed(totals.base_changed);
  published.done.set_undiffed(totals.undiffed);
  published.changed = totals.changed;
  published.done.set_wire_bytes(totals.wire_bytes);
  absl::MutexLock lock(&totals.mutex);
  published.refusal = std::string(totals.refusal.message());
  return published;
}

bool Source::CarryOver(const Attempt& attempt, const StoredBlock& block) {
  std::vector<Journal::Entry> entries = {{block.key}};
  for (const Piece& piece : block.pieces) entries.push_back({piece.id});
  for (Journal::Entry& entry : entries) {
    const std::optional<uint64_t> known = holdings_.journal.Fingerprint(attempt.previous, entry.id);
    if (!known) return false;
    entry.fingerprint = *known;
  }
  absl::MutexLock lock(&block.copies->mutex);
  if (BlockCopies::Copy& staged = block.copies->current; staged.bytes != nullptr) {
    if (staged.version != attempt.previous) return false;
    staged.version = attempt.version;
  }
  holdings_.journal.Record(attempt.version, entries);
  return true;
}

absl::Status Source::Absorb(const Attempt& attempt, const StoredBlock& block, const std::byte* slot,
                            Totals& totals) {
  thread_local std::vector<Changes> changes;
  thread_local std::vector<Journal::Entry> entries;
  if (changes.size() < block.pieces.size()) changes.resize(block.pieces.size());
  entries.clear();

  BlockCopies& copies = *block.copies;
  absl::MutexLock lock(&copies.mutex);
  if (writable_ != attempt.version) return Unavailable("version ", attempt.version, " was aborted.");
  std::byte* stored = copies.current.bytes.get();
  const bool diff = attempt.diff && copies.current.version != 0 && !block.frozen;
  if (!diff && !block.frozen) totals.undiffed += block.box.elements();

  bool reversible = diff && !block.pieces.empty();
  uint64_t sum = 0;
  for (size_t i = 0; i < block.pieces.size(); ++i) {
    const Piece& piece = block.pieces[i];
    const ConstView now = block.ViewOf(slot, piece.box);
    Journal::Entry& entry = entries.emplace_back(
        Journal::Entry{piece.id, kernels_.Fingerprint(now, piece.box.offset, piece.salt)});
    sum += entry.fingerprint;
    if (block.frozen) continue;
    if (!diff) {
      entry.changed = holdings_.journal.Fingerprint(attempt.previous, piece.id) != entry.fingerprint;
      totals.wire_bytes += WholeFrameBytes(now.bytes());
      continue;
    }
    const ConstView base = block.ViewOf(stored, piece.box).AsConst();
    const std::optional<uint64_t> known = holdings_.journal.Fingerprint(copies.current.version, piece.id);
    const FrameLabel label{piece.id,
                           known ? *known : kernels_.Fingerprint(base, piece.box.offset, piece.salt),
                           entry.fingerprint};
    entry.base = label.base;
    entry.changed = label.base != label.result;
    const Delta delta = Compare(attempt, now, base, label, changes[i], totals);
    entry.dense = delta == Delta::kDense;
    reversible &= delta == Delta::kHeld;
  }
  const ConstView whole = block.ViewOf(slot, block.box);
  entries.push_back(
      {block.key, block.tiled ? sum : kernels_.Fingerprint(whole, block.box.offset, block.salt)});
  if (block.frozen) {
    const std::optional<uint64_t> known = holdings_.journal.Fingerprint(attempt.previous, block.key);
    if (known && *known != entries.back().fingerprint) totals.base_changed = true;
  }

  if (stored != nullptr) {
    if (!reversible) holdings_.store.KeepIfPinned(block, copies);
    if (reversible && block.tiled) {
      // Patching leaves most cache lines clean, so less is written back to memory than by a copy.
      for (size_t i = 0; i < block.pieces.size(); ++i) {
        if (changes[i].count > 0)
          kernels_.Patch(block.ViewOf(stored, block.pieces[i].box), changes[i], Direction::kForward);
      }
    } else {
      kernels_.Copy(block.ViewOf(stored, block.box), whole);
    }
    copies.current.version = attempt.version;
  }
  holdings_.journal.Record(attempt.version, entries);
  return absl::OkStatus();
}

Source::Delta Source::Compare(const Attempt& attempt, const ConstView& now, const ConstView& base,
                              const FrameLabel& label, Changes& changes, Totals& totals) {
  // Past one half, patching costs the engine more than the bytes save.
  const int64_t limit = now.elements() / 2;
  const int64_t count = kernels_.Diff(now, base, limit, changes);
  totals.changed += count;
  if (count == 0) return Delta::kHeld;
  const std::optional<std::string> frame =
      count <= limit ? EncodeSparse(label, now.elements(), changes) : std::nullopt;
  if (frame) {
    const FrameHeader header{label, Encoding::kSparse, now.width, now.elements(), count};
    const absl::Status added = holdings_.deltas.Add(attempt.version, header, *frame);
    if (added.ok()) {
      totals.wire_bytes += std::ssize(*frame);
      return Delta::kHeld;
    }
    absl::MutexLock lock(&totals.mutex);
    totals.refusal.Update(added);
  }
  totals.wire_bytes += WholeFrameBytes(now.bytes());
  return frame ? Delta::kRefused : Delta::kDense;
}

}  // namespace weightsync
