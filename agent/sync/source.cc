#include "agent/sync/source.h"

#include <set>

#include "agent/delta/frame.h"
#include "agent/sync/block_writer.h"
#include "agent/sync/marked_writer.h"
#include "agent/tensor/wire.h"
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

}  // namespace

std::vector<std::pair<uint32_t, std::string>> Source::Casts(uint64_t member) const {
  std::set<std::pair<uint32_t, std::string>> casts;
  const std::shared_ptr<const BlockSet> blocks = holdings_.store.blocks();
  for (const StoredBlock& block : blocks->blocks) {
    if (block.member == member && !block.frozen) casts.emplace(block.shard, block.dtype.name);
  }
  return {casts.begin(), casts.end()};
}

absl::StatusOr<Published> Source::Publish(uint64_t member, const Port& port, uint64_t version,
                                          const pb::Marks& marks, const Wait& wait) {
  const absl::StatusOr<Attempt> attempt = [this] {
    absl::MutexLock lock(&mutex_);
    return attempt_;
  }();
  if (!attempt.ok()) return attempt.status();
  if (attempt->version != version) return Unavailable("version ", version, " was aborted.");

  Published published;
  Screen screen(attempt->screening, attempt->previous_screened ? attempt->previous : 0, holdings_.journal,
                history_, port);
  Publication publication{holdings_, *attempt, writable_, port, screen};
  const auto unchanged = FindUnchanged(member, publication, wait);
  if (!unchanged.ok()) return unchanged.status();
  const bool has_marks = attempt->marked && marks.since() != 0 && marks.since() <= attempt->previous &&
                         marks.unmarked_size() == std::ssize(port.layout->shards);
  int64_t frozen = 0;
  BlockWriter blocks(publication, kernels_, wait);
  for (const StoredBlock& block : attempt->blocks->blocks) {
    if (block.member != member || (block.frozen && unchanged->contains(&block) && CarryOver(*attempt, block)))
      continue;
    RETURN_IF_ERROR(blocks.Add(block));
    frozen += block.frozen ? block.box.elements() : 0;
    published.elements += block.box.elements();
  }
  RETURN_IF_ERROR(blocks.Finish());
  if (attempt->marked) {
    MarkedWriter pieces(publication, wait);
    for (const StoredBlock& block : attempt->blocks->blocks) {
      if (block.member != member || block.frozen) continue;
      const auto shard = static_cast<int>(block.shard);
      RETURN_IF_ERROR(
          pieces.Add(block, has_marks && shard < marks.unmarked_size() && marks.unmarked(shard) == 0));
    }
    RETURN_IF_ERROR(pieces.Finish());
  }

  published.done.set_diffed(published.elements - frozen - publication.undiffed);
  published.done.set_base_unkept(attempt->base_unkept);
  published.done.set_base_changed(publication.base_changed);
  published.done.set_undiffed(publication.undiffed);
  if (publication.hastened) published.done.set_fast_link(attempt->link_rate);
  published.changed = publication.changed;
  published.done.set_wire_bytes(publication.wire_bytes);
  absl::MutexLock lock(&publication.mutex);
  published.refusal = std::string(publication.refusal.message());
  published.done.set_unkept(attempt->unkept.empty() ? std::string(publication.unkept.message())
                                                    : attempt->unkept);
  published.done.set_unmarked(UnmarkedReason(publication.unmarked, marks, port));
  return published;
}

absl::StatusOr<absl::flat_hash_set<const StoredBlock*>> Source::FindUnchanged(uint64_t member,
                                                                              Publication& publication,
                                                                              const Wait& wait) const {
  const Attempt& attempt = publication.attempt;
  absl::Mutex mutex;
  absl::flat_hash_set<const StoredBlock*> unchanged;
  Pass pass(publication.port.pump, wait);
  for (const StoredBlock& block : attempt.blocks->blocks) {
    if (!block.frozen || block.member != member) continue;
    const std::optional<uint64_t> known = holdings_.journal.Fingerprint(attempt.previous, block.key);
    if (!known) continue;
    absl::StatusOr<Step> step = publication.StepFor(list::Op::kFingerprint, block, block.box, block.salt);
    if (!step.ok()) return step.status();
    step->brief = true;
    step->use = [&, known](const Contents& contents) {
      publication.screen.Suspects(block, block.key, contents);
      absl::MutexLock lock(&mutex);
      if (contents.fingerprint == known) unchanged.insert(&block);
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(pass.Add(*std::move(step)));
  }
  RETURN_IF_ERROR(pass.Finish());
  return unchanged;
}

absl::Status Source::SumCopies(uint64_t member, const Port& port, const Wait& wait, pb::Done& done) const {
  mutex_.Lock();
  const auto found = copies_.find(member);
  std::vector<pb::Copy> copies = found != copies_.end() ? found->second : std::vector<pb::Copy>();
  mutex_.Unlock();
  std::vector<std::atomic<uint64_t>> sums(copies.size());
  Pass pass(port.pump, wait);
  for (size_t i = 0; i < copies.size(); ++i) {
    const auto add = [&sum = sums[i]](const Contents& contents) {
      sum += contents.fingerprint;
      return absl::OkStatus();
    };
    for (const uint32_t number : copies[i].shards()) {
      if (number >= port.layout->shards.size())
        return Unavailable("the plan for ", port.name, " lacks a shard.");
      const Shard& shard = port.layout->shards[number];
      const Box whole = copies[i].has_box() ? FromProto(copies[i].box()) : shard.box;
      if (!shard.box.Contains(whole))
        return Unavailable("the plan for ", port.name, " does not fit its shards.");
      const uint64_t salt = SaltOf(shard.name);
      for (const Box& box : Cut(whole, kBlockBytes / shard.dtype.width))
        RETURN_IF_ERROR(pass.Add(
            Step::Fingerprint({number, box.Within(shard.box), shard.dtype}, {box.offset, salt}, add)));
    }
  }
  RETURN_IF_ERROR(pass.Finish());
  for (size_t i = 0; i < copies.size(); ++i) {
    pb::Copy& copy = *done.add_copies() = std::move(copies[i]);
    copy.mutable_shards()->Truncate(std::min(1, copy.shards_size()));
    copy.set_sum(sums[i]);
  }
  return absl::OkStatus();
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
  const auto record = [&](const StoredBlock& block, uint64_t id, const Box& box, uint64_t salt) {
    absl::StatusOr<Region> region = port.RegionOf(block.shard, box, &block.dtype);
    if (!region.ok()) return region.status();
    return pass.Add(Step::Fingerprint(*std::move(region), {box.offset, salt},
                                      [&journal, version, id](const Contents& contents) {
                                        const Journal::Entry entry[] = {{id, contents.fingerprint}};
                                        journal.Record(version, entry);
                                        return absl::OkStatus();
                                      }));
  };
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
    RETURN_IF_ERROR(record(block, block.key, block.box, block.salt));
    for (const Piece& piece : block.pieces) {
      if (!journal.Fingerprint(version, piece.id))
        RETURN_IF_ERROR(record(block, piece.id, piece.box, piece.salt));
    }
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

}  // namespace weightsync
