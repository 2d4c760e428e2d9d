#include "agent/sync/source.h"

#include <set>

#include "agent/delta/frame.h"
#include "agent/kernels/marks.h"
#include "agent/kernels/numbers.h"
#include "common/protocol.h"
#include "common/text.h"

namespace weightsync {
namespace {

// Which tensors went whole under the AdamW detector, and why the first did.
std::string UnmarkedReason(const std::set<uint32_t>& shards, const pb::Marks& marks, const Port& port) {
  if (shards.empty()) return "";
  const auto shard = static_cast<int>(*shards.begin());
  const uint32_t code = shard < marks.unmarked_size() ? marks.unmarked(shard) : 0;
  const std::string why = code > 0 && code <= static_cast<uint32_t>(marks.reasons_size())
                              ? Clipped(marks.reasons(static_cast<int>(code - 1)), kMaxTensorName)
                              : "no marks lead to it from the last version";
  return absl::StrCat(port.layout->shards[shard].name,
                      shards.size() > 1 ? " and " + Counted(std::ssize(shards) - 1, "more shard") : "",
                      " went whole: ", why, ".");
}

absl::Status CheckFinite(const StoredBlock& block, const std::byte* slot, const Port& port) {
  const std::optional<int64_t> found = FindNonFinite(block.ViewOf(slot, block.box), block.dtype.name);
  if (!found) return absl::OkStatus();
  return CheckError(port.name, " holds a NaN or an infinity in ", port.layout->shards[block.shard].name,
                    ToString(block.box.IndexOf(*found)), ", as ", block.dtype.name,
                    ", and spec.checker.rejectNonFinite is set. The version was not committed.");
}

// Otherwise the block's fingerprint is the sum of its pieces'.
bool WantsWhole(const StoredBlock& block) { return !block.tiled || block.pieces.size() == 1; }

std::optional<Step::Keys> KeysOf(const StoredBlock& block) {
  return WantsWhole(block) ? std::optional(Step::Keys{block.box.offset, block.salt}) : std::nullopt;
}

Contents PieceOf(const StoredBlock& block, const Contents& whole, const Piece& piece) {
  const ConstView view = whole.view.Sub(piece.box.Within(block.box));
  const bool known = block.tiled && WantsWhole(block);
  return {view, whole.kernels,
          known ? whole.fingerprint : whole.kernels.Fingerprint(view, piece.box.offset, piece.salt)};
}

// A diff leaves room for the most changes that it could have found.
Changes Trimmed(const Changes& changes) {
  return {changes.width,
          changes.count,
          {changes.positions.begin(), changes.positions.begin() + changes.count},
          {changes.differences.begin(), changes.differences.begin() + changes.count * changes.width}};
}

}  // namespace

struct Source::Totals {
  Gpu* gpu = nullptr;  // Of the rank's device window.

  std::atomic<int64_t> changed = 0;
  std::atomic<int64_t> wire_bytes = 0;
  std::atomic<int64_t> undiffed = 0;
  std::atomic<bool> base_changed = false;
  std::atomic<bool> hastened = false;
  absl::Mutex mutex;
  absl::Status refusal ABSL_GUARDED_BY(mutex);
  absl::Status unkept ABSL_GUARDED_BY(mutex);  // The node has some piece in no form at all.
  std::set<uint32_t> unmarked ABSL_GUARDED_BY(mutex);
};

std::vector<std::pair<uint32_t, std::string>> Source::Casts(uint64_t member) const {
  std::set<std::pair<uint32_t, std::string>> casts;
  const std::shared_ptr<const BlockSet> blocks = holdings_.store.blocks();
  for (const StoredBlock& block : blocks->blocks) {
    if (block.member == member && !block.frozen) casts.emplace(block.shard, block.dtype.name);
  }
  return {casts.begin(), casts.end()};
}

absl::StatusOr<Published> Source::Publish(uint64_t member, const Port& port, uint64_t version,
                                          uint64_t base_as_of, const pb::Marks& marks, const Wait& wait) {
  const absl::StatusOr<Attempt> attempt = [this] {
    absl::MutexLock lock(&mutex_);
    return attempt_;
  }();
  if (!attempt.ok()) return attempt.status();
  if (attempt->version != version) return Unavailable("version ", version, " was aborted.");

  Published published;
  Totals totals;
  const bool base_stands = base_as_of != 0 && base_as_of == attempt->previous && attempt->base_checked;
  const bool has_marks = attempt->marked && marks.since() != 0 && marks.since() <= attempt->previous &&
                         marks.unmarked_size() == std::ssize(port.layout->shards);
  int64_t frozen = 0;
  Pass pass(port.pump, wait);
  totals.gpu = pass.gpu();
  for (const StoredBlock& block : attempt->blocks->blocks) {
    if (block.member != member || (block.frozen && base_stands && CarryOver(*attempt, block))) continue;
    absl::StatusOr<Region> region = port.RegionOf(block.shard, block.box, &block.dtype);
    if (!region.ok()) return region.status();
    const bool marked = has_marks && !block.frozen && marks.unmarked(static_cast<int>(block.shard)) == 0;
    const bool screened = attempt->reject_non_finite && block.parameter;
    const auto absorb = [&](const Contents& contents) {
      return Absorb(*attempt, block, contents, nullptr, totals);
    };
    const auto absorb_on_host = [&, marked, screened](const std::byte* slot) {
      if (screened) RETURN_IF_ERROR(CheckFinite(block, slot, port));
      const ConstView view = block.ViewOf(slot, block.box);
      const uint64_t whole = WantsWhole(block) ? kernels_.Fingerprint(view, block.box.offset, block.salt) : 0;
      return Absorb(*attempt, block, {view, kernels_, whole},
                    marked ? slot + RoundUp(block.bytes(), kAlignment) : nullptr, totals);
    };
    RETURN_IF_ERROR(pass.Add(
        attempt->marked || screened
            ? Step{marked ? pb::Batch::FILL_MARKED : pb::Batch::FILL, *std::move(region), 0, absorb_on_host}
            : Step::Read(*std::move(region), KeysOf(block), absorb)));
    frozen += block.frozen ? block.box.elements() : 0;
    published.elements += block.box.elements();
  }
  RETURN_IF_ERROR(pass.Finish());

  published.done.set_diffed(published.elements - frozen - totals.undiffed);
  published.done.set_base_unkept(attempt->base_unkept);
  published.done.set_base_changed(totals.base_changed);
  published.done.set_undiffed(totals.undiffed);
  if (totals.hastened) published.done.set_fast_link(attempt->link_rate);
  published.changed = totals.changed;
  published.done.set_wire_bytes(totals.wire_bytes);
  absl::MutexLock lock(&totals.mutex);
  published.refusal = std::string(totals.refusal.message());
  published.done.set_unkept(attempt->unkept.empty() ? std::string(totals.unkept.message()) : attempt->unkept);
  published.done.set_unmarked(UnmarkedReason(totals.unmarked, marks, port));
  return published;
}

std::optional<Published> Source::Defer(uint64_t member, uint64_t version) const {
  absl::MutexLock lock(&mutex_);
  if (!attempt_.ok() || attempt_->version != version || !attempt_->bare) return std::nullopt;
  Published published{.deferred = true};
  int64_t wire_bytes = 0;
  for (const StoredBlock& block : attempt_->blocks->blocks) {
    if (block.member != member) continue;
    published.elements += block.box.elements();
    for (const Piece& piece : block.pieces)
      wire_bytes += WholeFrameBytes(piece.box.elements() * block.dtype.width);
  }
  published.done.set_undiffed(published.elements);
  published.done.set_wire_bytes(wire_bytes);
  return published;
}

absl::Status Source::Complete(uint64_t member, const Port& port, uint64_t version, const Wait& wait) {
  Journal& journal = holdings_.journal;
  const std::shared_ptr<const BlockSet> blocks = holdings_.store.blocks();
  Pass pass(port.pump, wait);
  for (const StoredBlock& block : blocks->blocks) {
    if (block.member != member) continue;
    Journal::Entry sum[] = {{block.key, 0}};
    bool summed = block.tiled;
    for (const Piece& piece : block.pieces) {
      const std::optional<uint64_t> known = journal.Fingerprint(version, piece.id);
      summed &= known.has_value();
      sum[0].fingerprint += known.value_or(0);
    }
    if (summed) {
      journal.Record(version, sum);
      continue;
    }
    absl::StatusOr<Region> region = port.RegionOf(block.shard, block.box, &block.dtype);
    if (!region.ok()) return region.status();
    const auto record = [&](const Contents& contents) {
      std::vector<Journal::Entry> entries = {{block.key, contents.fingerprint}};
      for (const Piece& piece : block.pieces)
        entries.push_back({piece.id, PieceOf(block, contents, piece).fingerprint});
      RETURN_IF_ERROR(contents.kernels.status());
      journal.Record(version, entries);
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(
        pass.Add(Step::Read(*std::move(region), Step::Keys{block.box.offset, block.salt}, record)));
  }
  return pass.Finish();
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

absl::Status Source::Absorb(const Attempt& attempt, const StoredBlock& block, const Contents& contents,
                            const std::byte* marks, Totals& totals) {
  thread_local Changes changes;
  thread_local std::vector<Journal::Entry> entries;
  entries.clear();
  // Of the pieces that have been patched in the store. They are undone if a later piece has no delta.
  std::vector<Changes> earlier;

  BlockCopies& copies = *block.copies;
  absl::MutexLock lock(&copies.mutex);
  if (writable_ != attempt.version) return Unavailable("version ", attempt.version, " was aborted.");
  std::byte* stored = copies.current.bytes.get();
  if (stored != nullptr && totals.gpu != nullptr) totals.gpu->Pin(copies.current.bytes);
  const bool diff = attempt.diff && copies.current.version != 0 && !block.frozen;
  if (!diff && !block.frozen && !attempt.marked) totals.undiffed += block.box.elements();

  bool reversible = diff && !block.pieces.empty();
  uint64_t sum = 0;
  for (size_t i = 0; i < block.pieces.size(); ++i) {
    const Piece& piece = block.pieces[i];
    const Contents now = PieceOf(block, contents, piece);
    Journal::Entry& entry = entries.emplace_back(Journal::Entry{piece.id, now.fingerprint});
    sum += entry.fingerprint;
    if (block.frozen) continue;
    if (attempt.marked) {
      EncodeMarked(attempt, block, piece, contents.view.data, marks, stored != nullptr, entry, totals);
      continue;
    }
    if (!diff) {
      entry.changed = holdings_.journal.Fingerprint(attempt.previous, piece.id) != entry.fingerprint;
      totals.wire_bytes += WholeFrameBytes(now.view.bytes());
      continue;
    }
    const View base = block.ViewOf(stored, piece.box);
    const std::optional<uint64_t> known = holdings_.journal.Fingerprint(copies.current.version, piece.id);
    const FrameLabel label{
        piece.id, known ? *known : kernels_.Fingerprint(base.AsConst(), piece.box.offset, piece.salt),
        entry.fingerprint};
    entry.base = label.base;
    entry.changed = label.base != label.result;
    // Patching leaves most cache lines clean, so less is written back to memory than by a copy.
    const bool patch = reversible && block.tiled;
    const Delta delta = Compare(attempt, now, base, patch, label, changes, totals);
    entry.dense = delta == Delta::kDense;
    reversible &= delta == Delta::kHeld;
    if (patch && reversible && i + 1 < block.pieces.size()) earlier.push_back(Trimmed(changes));
    for (; !reversible && !earlier.empty(); earlier.pop_back())
      kernels_.Patch(block.ViewOf(stored, block.pieces[earlier.size() - 1].box), earlier.back(),
                     Direction::kBackward);
  }
  // A GPU that fails after its last diff has done no harm, and the store has been patched.
  if (!reversible || !block.tiled) RETURN_IF_ERROR(contents.kernels.status());
  entries.push_back({block.key, block.tiled ? sum : contents.fingerprint});
  if (block.frozen) {
    const std::optional<uint64_t> known = holdings_.journal.Fingerprint(attempt.previous, block.key);
    if (known && *known != entries.back().fingerprint) totals.base_changed = true;
  }

  if (stored != nullptr) {
    if (!reversible) holdings_.store.KeepIfPinned(block, copies);
    if (!reversible || !block.tiled) {
      copies.current.version = 0;  // A GPU may fail half way.
      contents.kernels.Copy(block.ViewOf(stored, block.box), contents.view);
      RETURN_IF_ERROR(contents.kernels.status());
    }
    copies.current.version = attempt.version;
  }
  holdings_.journal.Record(attempt.version, entries);
  return absl::OkStatus();
}

void Source::EncodeMarked(const Attempt& attempt, const StoredBlock& block, const Piece& piece,
                          const std::byte* slot, const std::byte* marks, bool stored, Journal::Entry& entry,
                          Totals& totals) {
  thread_local Changes changes;
  const ConstView now = block.ViewOf(slot, piece.box);
  entry.base = holdings_.journal.Fingerprint(attempt.previous, piece.id);
  entry.changed = entry.base != entry.fingerprint;
  if (!entry.changed) return;

  changes.count = 0;
  if (marks != nullptr && entry.base)
    GatherMarked(block.ViewOf(slot, block.box), marks, piece.box.Within(block.box), changes);
  totals.changed += changes.count;
  FrameLabel label{piece.id, entry.base.value_or(0), entry.fingerprint};
  const bool sparse = changes.count > 0 && changes.count <= MostChangesEver(now.elements());
  if (const auto frame =
          sparse ? EncodeSparse(label, now.elements(), changes, Encoding::kValues) : std::nullopt) {
    const FrameHeader header{label, Encoding::kValues, now.width, now.elements(), changes.count};
    const absl::Status added = holdings_.deltas.Add(attempt.version, header, *frame);
    totals.wire_bytes += added.ok() ? std::ssize(*frame) : 0;
    if (added.ok()) return;
    absl::MutexLock lock(&totals.mutex);
    totals.refusal.Update(added);
  }

  // For a buffer, or a piece of which most has changed, the whole piece is the delta that was expected.
  entry.dense = entry.base && (changes.count > 0 || !block.parameter);
  totals.wire_bytes += WholeFrameBytes(now.bytes());
  if (!entry.dense) label.base = 0;
  // A staged copy goes with the next version, and a replica that lags would then find no way through this
  // one.
  absl::Status kept;
  if (!stored || (!attempt.lasting && entry.base)) {
    const Frame whole = WholeFrame(label, now, Checksummed::kYes);
    kept = holdings_.deltas.Add(attempt.version, whole.header, whole.bytes);
  }
  absl::MutexLock lock(&totals.mutex);
  if (!stored) totals.unkept.Update(kept);
  if (entry.dense) return;
  totals.undiffed += now.elements();
  totals.unmarked.insert(block.shard);
}

Source::Delta Source::Compare(const Attempt& attempt, const Contents& contents, const View& base, bool patch,
                              const FrameLabel& label, Changes& changes, Totals& totals) {
  const ConstView& now = contents.view;
  const int64_t limit = holdings_.link.MostChanges(now.elements(), now.width, attempt.link_rate);
  const int64_t count = patch ? contents.kernels.DiffAndPatch(now, base, limit, changes)
                              : contents.kernels.Diff(now, base.AsConst(), limit, changes);
  if (count < 0 || (!patch && !contents.kernels.status().ok())) return Delta::kRefused;
  totals.changed += count;
  if (count == 0) return Delta::kHeld;
  if (count > limit && count <= MostChangesEver(now.elements())) totals.hastened = true;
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
  if (patch && count <= limit) kernels_.Patch(base, changes, Direction::kBackward);
  totals.wire_bytes += WholeFrameBytes(now.bytes());
  return frame ? Delta::kRefused : Delta::kDense;
}

}  // namespace weightsync
