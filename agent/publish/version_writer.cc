#include "agent/publish/version_writer.h"

#include <set>

#include "agent/delta/frame.h"
#include "agent/plan/layout.h"
#include "agent/publish/adamw_detector.h"
#include "agent/publish/snapshot_detector.h"
#include "common/protocol.h"
#include "common/text.h"

namespace weightsync::publish {
namespace {

std::unique_ptr<Detector> CreateDetector(Publication& publication, const pb::Marks& marks, const Wait& wait) {
  if (publication.attempt.Is(pb::PublishPlan::ADAMW))
    return std::make_unique<AdamWDetector>(publication, marks, wait);
  return std::make_unique<SnapshotDetector>(publication, wait);
}

// Which tensors went whole under the AdamW detector, and why the first did.
std::string UnmarkedReason(const std::set<uint32_t>& shards, const pb::Marks& marks,
                           const RankMemory& memory) {
  const auto shard = static_cast<int>(*shards.begin());
  const uint32_t code = shard < marks.unmarked_size() ? marks.unmarked(shard) : 0;
  const std::string why = code > 0 && code <= static_cast<uint32_t>(marks.reasons_size())
                              ? Clipped(marks.reasons(static_cast<int>(code - 1)), kMaxTensorName)
                              : "no marks lead to it from the last version";
  return absl::StrCat(memory.layout->shards[shard].name,
                      shards.size() > 1 ? " and " + Counted(std::ssize(shards) - 1, "more shard") : "",
                      " went whole: ", why, ".");
}

}  // namespace

VersionWriter::VersionWriter(TrainerStore& store, Attempt attempt, uint64_t member, const RankMemory& memory)
    : store_(store),
      attempt_(std::move(attempt)),
      member_(member),
      memory_(memory),
      blocks_(std::ranges::lower_bound(attempt_.blocks->blocks, member, {}, &StoredBlock::member),
              std::ranges::upper_bound(attempt_.blocks->blocks, member, {}, &StoredBlock::member)) {}

std::set<std::pair<uint32_t, std::string>> VersionWriter::Casts() const {
  std::set<std::pair<uint32_t, std::string>> casts;
  for (const StoredBlock& block : blocks_) {
    if (!block.frozen) casts.emplace(block.shard, block.dtype.name);
  }
  return casts;
}

absl::StatusOr<Published> VersionWriter::Write(const pb::Marks& marks, const Wait& wait) {
  Published published{attempt_.refusals};
  if (attempt_.plan.fingerprinting() == pb::PublishPlan::WHEN_FETCHED && !attempt_.tag) {
    // The node keeps nothing, so this only counts what Read would come to.
    published.deferred = true;
    int64_t wire_bytes = 0;
    for (const StoredBlock& block : blocks_) {
      published.elements += block.box.elements();
      for (uint32_t i = 0; i < block.pieces; ++i)
        wire_bytes += delta::WholeFrameBytes(block.piece(i).bytes());
    }
    published.filled.set_undiffed(published.elements);
    published.filled.set_wire_bytes(wire_bytes);
  } else {
    RETURN_IF_ERROR(Read(marks, wait, published));
  }
  RETURN_IF_ERROR(SumCopies(wait, published.filled));
  return published;
}

absl::Status VersionWriter::Read(const pb::Marks& marks, const Wait& wait, Published& published) {
  Publication publication{store_, attempt_, memory_};
  ASSIGN_OR_RETURN(const auto unchanged, FindUnchanged(publication, wait));
  const std::unique_ptr<Detector> detector = CreateDetector(publication, marks, wait);
  int64_t frozen = 0;
  for (const StoredBlock& block : blocks_) {
    if (block.frozen && unchanged.contains(&block) && CarryOver(block)) continue;
    RETURN_IF_ERROR(detector->Add(block));
    frozen += block.frozen ? block.box.elements() : 0;
    published.elements += block.box.elements();
  }
  RETURN_IF_ERROR(detector->Finish());

  pb::Filled& filled = published.filled;
  filled.set_diffed(published.elements - frozen - publication.undiffed);
  filled.set_undiffed(publication.undiffed);
  filled.set_frozen_changed(publication.frozen_changed);
  filled.set_wire_bytes(publication.wire_bytes);
  if (publication.sent_whole) filled.set_bandwidth(attempt_.bandwidth);
  published.changed = publication.changed;
  absl::MutexLock lock(&publication.mutex);
  published.refusal = publication.refusal;
  if (!publication.lost.ok() && !filled.has_refusal())
    filled.set_refusal(std::string(publication.lost.message()));
  if (!publication.unmarked.empty())
    filled.set_unmarked(UnmarkedReason(publication.unmarked, marks, memory_));
  return absl::OkStatus();
}

absl::StatusOr<absl::flat_hash_set<const StoredBlock*>> VersionWriter::FindUnchanged(Publication& publication,
                                                                                     const Wait& wait) const {
  absl::Mutex mutex;
  absl::flat_hash_set<const StoredBlock*> unchanged;
  Pass pass(memory_.pump, wait);
  for (const StoredBlock& block : blocks_) {
    const std::optional<uint64_t> known =
        block.frozen ? store_.manifests().Fingerprint(attempt_.previous, block.key) : std::nullopt;
    if (!known) continue;
    ASSIGN_OR_RETURN(Step step, publication.StepFor(list::Op::kFingerprint, block, block.box, block.salt));
    step.brief = true;
    step.use = [&, known](const Contents& contents) {
      publication.screen.Suspects(block, block.key, contents);
      absl::MutexLock lock(&mutex);
      if (contents.fingerprint == known) unchanged.insert(&block);
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(pass.Add(std::move(step)));
  }
  RETURN_IF_ERROR(pass.Finish());
  return unchanged;
}

bool VersionWriter::CarryOver(const StoredBlock& block) {
  std::vector<store::ManifestEntry> entries;
  for (uint32_t part = 0; part <= block.pieces; ++part) {
    const std::optional<uint64_t> known = store_.manifests().Fingerprint(attempt_.previous, block.IdOf(part));
    if (!known) return false;
    entries.push_back({block.IdOf(part), *known});
  }
  absl::MutexLock lock(&block.copies->mutex);
  if (store::BlockCopies::Copy& copy = block.copies->current; copy.bytes != nullptr) {
    if (copy.version != attempt_.previous) return false;
    copy.version = attempt_.version;
  }
  store_.manifests().Record(attempt_.version, entries);
  return true;
}

absl::Status VersionWriter::SumCopies(const Wait& wait, pb::Filled& filled) const {
  const auto found = attempt_.ranks->find(member_);
  if (found == attempt_.ranks->end()) return absl::OkStatus();
  const std::vector<pb::Copy>& copies = found->second.copies;
  std::vector<std::atomic<uint64_t>> sums(copies.size());
  Pass pass(memory_.pump, wait);
  for (size_t i = 0; i < copies.size(); ++i) {
    for (const uint32_t number : copies[i].shards()) {
      if (number >= memory_.layout->shards.size())
        return Unavailable("the plan for ", memory_.name, " lacks a shard.");
      const Shard& shard = memory_.layout->shards[number];
      const Box box = copies[i].has_box() ? FromProto(copies[i].box()) : shard.box;
      RETURN_IF_ERROR(window::AddToSum(pass, number, shard, box, plan::SaltOf(shard.name), sums[i]));
    }
  }
  RETURN_IF_ERROR(pass.Finish());
  for (size_t i = 0; i < copies.size(); ++i) {
    pb::Copy& copy = *filled.add_copies() = copies[i];
    copy.mutable_shards()->Truncate(std::min(1, copy.shards_size()));
    copy.set_sum(sums[i]);
  }
  return absl::OkStatus();
}

absl::Status VersionWriter::Complete(const Wait& wait) {
  store::VersionManifests& manifests = store_.manifests();
  const auto record = [&](uint64_t id, uint64_t fingerprint) {
    const store::ManifestEntry entry{id, fingerprint};
    manifests.Record(attempt_.version, {&entry, 1});
    return absl::OkStatus();
  };
  Pass pass(memory_.pump, wait);
  for (const StoredBlock& block : blocks_) {
    const auto read = [&](uint64_t id, const Box& box, uint64_t salt) -> absl::Status {
      ASSIGN_OR_RETURN(window::Region region, memory_.RegionOf(block.shard, box, &block.dtype));
      return pass.Add(Step::Fingerprint(
          std::move(region), {box.offset, salt},
          [&record, id](const Contents& contents) { return record(id, contents.fingerprint); }));
    };
    uint64_t sum = 0;
    bool summed = block.tiled;
    for (uint32_t i = 0; i < block.pieces; ++i) {
      const Piece piece = block.piece(i);
      const std::optional<uint64_t> known = manifests.Fingerprint(attempt_.version, piece.id);
      if (!known) RETURN_IF_ERROR(read(piece.id, piece.box, piece.salt));
      summed &= known.has_value();
      sum += known.value_or(0);
    }
    RETURN_IF_ERROR(summed ? record(block.key, sum) : read(block.key, block.box, block.salt));
  }
  return pass.Finish();
}

}  // namespace weightsync::publish
