#include "agent/audit/snapshot.h"

#include "common/status.h"

namespace weightsync::audit {
namespace {

int64_t AlignedBytes(const Subject& subject) {
  return memory::RoundUp(subject.shard().bytes(), memory::kAlignment);
}

Snapshot::StepFor Copying(list::Op op) {
  return [op](const Snapshot::Chunk& chunk, window::Region region) {
    return Step::With(op, std::move(region), chunk.view(), chunk.entry.arena);
  };
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Snapshot>> Snapshot::Take(const Account& account, Tag tag,
                                                               const std::string& owner,
                                                               const Inventory& inventory,
                                                               const std::shared_ptr<window::Pump>& pump,
                                                               const Wait& wait) {
  int64_t bytes = 0;
  for (const Subject& subject : inventory.subjects) bytes += AlignedBytes(subject);
  auto snapshot = std::make_shared<Snapshot>();
  if (bytes == 0) return snapshot;
  ASSIGN_OR_RETURN(Bytes arena, memory::MapArena(account, tag, owner, bytes));

  const std::byte* next = arena.get();
  for (const Subject& subject : inventory.subjects) {
    for (const Shard& shard : subject.names)
      snapshot->index_.try_emplace({shard.name, shard.box, shard.dtype.name}, snapshot->entries_.size());
    snapshot->entries_.push_back({subject, next, arena});
    next += AlignedBytes(subject);
  }
  Places places;
  for (const Entry& entry : snapshot->entries_) places.emplace_back(&entry, entry.subject.number);
  RETURN_IF_ERROR(Stream(places, pump, wait, Copying(list::Op::kRead)));
  return snapshot;
}

absl::Status Snapshot::Stream(const Places& places, const std::shared_ptr<window::Pump>& pump,
                              const Wait& wait, const StepFor& step_for) {
  Pass pass(pump, wait);
  for (const auto& [entry, number] : places) {
    const Shard& shard = entry->subject.shard();
    for (const Box& box : Chunks(shard)) {
      const Chunk chunk{*entry, box, FlatIndex(box.offset, shard.box.extent)};
      RETURN_IF_ERROR(pass.Add(step_for(chunk, {number, box, shard.dtype})));
    }
  }
  return pass.Finish();
}

absl::Status Snapshot::Write(const Places& places, const std::shared_ptr<window::Pump>& pump,
                             const Wait& wait) {
  return Stream(places, pump, wait, Copying(list::Op::kWrite));
}

int64_t Snapshot::bytes() const {
  int64_t sum = 0;
  for (const Entry& entry : entries_) sum += entry.subject.shard().bytes();
  return sum;
}

const Snapshot::Entry* Snapshot::Find(const Shard& shard) const {
  const auto found = index_.find({shard.name, shard.box, shard.dtype.name});
  if (found == index_.end()) return nullptr;
  const Entry& entry = entries_[found->second];
  return entry.subject.shard().dtype == shard.dtype ? &entry : nullptr;
}

Snapshot::Places Snapshot::Locate(const Inventory& inventory, bool (*wanted)(const Subject&)) const {
  // One name and box may be in several places. While their order stands, each keeps its own copy.
  absl::flat_hash_map<uint32_t, const Entry*> by_number;
  for (const Entry& entry : entries_) by_number[entry.subject.number] = &entry;
  Places places;
  for (const Subject& subject : inventory.subjects) {
    const Entry* entry = Find(subject.shard());
    if (entry == nullptr || (wanted != nullptr && !wanted(subject))) continue;
    const Entry* same = by_number[subject.number];
    places.emplace_back(same != nullptr && Find(same->subject.shard()) == entry ? same : entry,
                        subject.number);
  }
  return places;
}

std::optional<ConstView> Snapshot::ViewOf(const Shard& shard, const Box& box) const {
  const Entry* entry = Find(shard);
  if (entry == nullptr) return std::nullopt;
  return ConstView::Dense(entry->data, shard.dtype.width, shard.box.extent).Sub(box.Within(shard.box));
}

}  // namespace weightsync::audit
