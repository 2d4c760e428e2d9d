#include "agent/sync/offloader.h"

#include <algorithm>
#include <atomic>

#include "common/text.h"

namespace weightsync {
namespace {

// The subjects that updates write, or the others. A view of a weight comes back with that weight.
Inventory Half(Inventory inventory, bool synced) {
  std::erase_if(inventory.subjects,
                [&](const Subject& subject) { return subject.synced != synced || !subject.scramble; });
  return inventory;
}

std::shared_ptr<const Snapshot> SnapshotOf(const std::shared_ptr<Shelf::Item>& item) {
  return item == nullptr ? nullptr : item->snapshot.load();
}

absl::StatusOr<uint64_t> ContentKey(const Inventory& inventory, const std::shared_ptr<Pump>& pump,
                                    const Wait& wait) {
  std::atomic<uint64_t> sum = 0;
  Pass pass(pump, wait);
  for (const Subject& subject : inventory.subjects) {
    const Shard& shard = subject.shard();
    const uint64_t salt = HashText(shard.ToMessage().SerializeAsString(), subject.number);
    for (const Box& box : Chunks(shard)) {
      RETURN_IF_ERROR(pass.Add(Step::Fingerprint({subject.number, box, shard.dtype}, {box.offset, salt},
                                                 [&sum](const Contents& contents) {
                                                   sum += contents.fingerprint;
                                                   return absl::OkStatus();
                                                 })));
    }
  }
  RETURN_IF_ERROR(pass.Finish());
  return sum.load();
}

}  // namespace

Offloader::Offloader(Node& node, uint64_t member, const pb::Join& join, const Port& port, Sink& sink)
    : node_(node),
      member_(member),
      group_(join.group()),
      port_(port),
      sink_(sink),
      has_slept_(join.offloaded()) {
  // The node's trainer ranks must keep their store from the next publish on.
  if (join.role() == pb::Join::ENGINE && Keeps(*node.spec())) ClaimPieces(0).IgnoreError();
}

Offloader::~Offloader() { node_.base().Leave(member_, Clock::now() + node_.spec()->timeout); }

bool Offloader::Keeps(const Spec& spec) const {
  const Spec::KeepBase keep = spec.KeepBaseOf(group_);
  return keep == Spec::KeepBase::kAlways ||
         (keep == Spec::KeepBase::kAuto &&
          (has_slept_ || claimed_ || port_.streams() || node_.base().claimed()));
}

absl::Status Offloader::ClaimPieces(uint64_t version) {
  claimed_ = true;
  sink_.SetBase(nullptr);
  absl::StatusOr<std::shared_ptr<const PieceSet>> pieces =
      node_.base().Claim(member_, sink_.needs(), version, port_.numa_node);
  if (!pieces.ok()) return pieces.status();
  sink_.SetBase(*std::move(pieces));
  return absl::OkStatus();
}

void Offloader::Claim(const Spec& spec, uint64_t version, Tally& tally) {
  if (Keeps(spec) || (tally.waking && claimed_)) {
    tally.base_refusal = std::string(ClaimPieces(version).message());
    // What goes to a loader cannot be read from the engine.
    if (port_.streams()) node_.base().SetAway(member_, true, false);
  } else {
    Unclaim();
    if (port_.streams()) tally.base_refusal = "keepBase is Never, so the loader's tensors come whole.";
  }
}

void Offloader::Unclaim() {
  if (!std::exchange(claimed_, false)) return;
  sink_.SetBase(nullptr);
  node_.base().Drop(member_);
}

absl::Status Offloader::Replenish(uint64_t version, const Wait& wait, Tally& tally) {
  if (!claimed_ || !tally.base_refusal.empty()) return absl::OkStatus();
  const absl::Status status = Fill(version, /*stale_too=*/false, wait).status();
  if (absl::IsResourceExhausted(status)) tally.base_refusal = std::string(status.message());
  // Damage is for verification to find and to mend.
  return absl::IsResourceExhausted(status) || absl::IsDataLoss(status) ? absl::OkStatus() : status;
}

absl::StatusOr<int64_t> Offloader::Fill(uint64_t version, bool stale_too, const Wait& wait) {
  Source& source = node_.source();
  if (std::ranges::any_of(sink_.entries(), &Sink::Entry::local)) RETURN_IF_ERROR(source.ReserveKept());
  int64_t bytes = 0;
  absl::flat_hash_set<uint64_t> read;
  Pass pass(port_.pump, wait);
  for (const Sink::Entry& entry : sink_.entries()) {
    StoredPiece* stored = sink_.Stored(entry);
    const std::optional<uint64_t> has = stored != nullptr ? stored->fingerprint() : std::nullopt;
    if (has == entry.target || (has && !stale_too)) continue;
    if (entry.local && source.Holds(entry.piece, entry.target, version)) continue;
    if (entry.streamed && stale_too) {
      return BudgetError("the node of ", port_.name, " has no copy of ", sink_.NameOf(entry),
                         ", which its loader was given.");
    }
    if (entry.streamed || !read.insert(entry.piece.id).second) continue;
    bytes += entry.region.bytes();
    const auto adopt = [&, stored](const Contents& contents) {
      if (contents.fingerprint != entry.target) {
        return CheckError(
            port_.name, " no longer holds version ", version, " in ", sink_.NameOf(entry),
            ", and its node has no other copy. Call update before the engine gives its memory up.");
      }
      if (stored != nullptr) {
        stored->Adopt(contents.view, entry.target);
      } else {
        source.Adopt(entry.piece, contents.view, version);
      }
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(
        pass.Add(Step::Read(entry.region, Step::Keys{entry.piece.box.offset, entry.piece.salt}, adopt)));
  }
  RETURN_IF_ERROR(pass.Finish());
  return bytes;
}

absl::StatusOr<std::shared_ptr<Shelf::Item>> Offloader::Save(const Inventory& inventory, bool stopgap,
                                                             const Wait& wait, int64_t& copied) {
  const absl::StatusOr<uint64_t> key = ContentKey(inventory, port_.pump, wait);
  if (!key.ok()) return key.status();
  std::shared_ptr<Shelf::Item> item = node_.shelf().Get(*key, stopgap);
  if (item->snapshot.load() != nullptr) return item;
  auto snapshot = Snapshot::Take(node_.account(), Tag::kOffload, "what " + port_.name + " has offloaded",
                                 inventory, port_.pump, wait);
  if (!snapshot.ok()) return snapshot.status();
  item->snapshot = *snapshot;
  copied += (*snapshot)->bytes();
  return item;
}

absl::StatusOr<Offloader::Secured> Offloader::Offload(uint64_t held, const pb::Outcome& newest, bool own_load,
                                                      const Visit& visit) {
  const absl::StatusOr<Inventory> inventory = ListInventory(port_, sink_, visit, Purpose::kOffload);
  if (!inventory.ok()) return inventory.status();
  const bool keeps = visit.spec.KeepBaseOf(group_) != Spec::KeepBase::kNever;
  Secured secured;
  pb::Report& report = secured.report;
  int64_t saved = 0;
  const Inventory unsynced = Half(*inventory, /*synced=*/false);
  auto remainder = Save(unsynced, /*stopgap=*/false, visit.wait, saved);
  if (!remainder.ok()) return remainder.status();

  // A start-up audit needs the engine's own load even when there is a version.
  const bool audited = own_load && visit.spec.audit == Spec::Audit::kStartup;
  absl::StatusOr<std::shared_ptr<Shelf::Item>> load = std::shared_ptr<Shelf::Item>();
  if (audited || (own_load && keeps && newest.version() == 0))
    load = Save(Half(*inventory, /*synced=*/true), /*stopgap=*/!audited, visit.wait, saved);
  if (!load.ok()) return load.status();

  if (keeps) {
    const bool planned = held != 0 && sink_.described() == held;
    const bool claimed_before = claimed_;
    absl::StatusOr<int64_t> copied = 0;
    if (const absl::Status claimed = ClaimPieces(held); !claimed.ok()) {
      copied = claimed;
    } else if (planned) {
      const auto hold = node_.base().Hold(held, visit.wait);
      copied = Fill(held, /*stale_too=*/node_.base().passed() <= held, visit.wait);
    }
    if (absl::IsResourceExhausted(copied.status()) && newest.stored()) {
      report.set_reason(
          absl::StrCat("The weights will come whole from the trainer's nodes: ", copied.status().message()));
      node_.stats().Count(metric::kFallbacks, {{"reason", "budget"}});
    } else if (!copied.ok()) {
      if (!claimed_before) Unclaim();
      return copied.status();
    } else if (planned) {
      secured.version = held;
      report.set_wire_bytes(*copied);
    }
  }
  RETURN_IF_ERROR(KeepSpare(port_, unsynced, visit.wait));
  remainder_ = *std::move(remainder);
  own_load_ = *std::move(load);
  has_slept_ = true;

  report.set_version(held);
  report.set_saved_bytes(saved);
  report.set_mode(report.wire_bytes() > 0 ? "full" : "none");
  report.set_verified("no");
  report.set_elements(sink_.elements());
  return secured;
}

void Offloader::Sleep(bool secured) {
  sink_.Forget();
  sink_.Unfollow();
  node_.base().SetAway(member_, true, secured);
}

bool Offloader::HoldOwnLoad() {
  std::shared_ptr<const Snapshot> load = SnapshotOf(own_load_);
  if (load == nullptr) return false;
  own_load_ = std::make_shared<Shelf::Item>();
  own_load_->snapshot = std::move(load);
  return true;
}

absl::StatusOr<bool> Offloader::Wake(const Visit& visit) {
  sink_.Forget();
  const std::shared_ptr<const Snapshot> remainder = SnapshotOf(remainder_);
  if (remainder == nullptr) {
    RETURN_IF_ERROR(port_.pump->RunHook(pb::Hook::RECOVER, visit.wait).status());
    return false;
  }
  const absl::StatusOr<Inventory> inventory = ListInventory(port_, sink_, visit, Purpose::kOffload);
  if (!inventory.ok()) return inventory.status();
  RETURN_IF_ERROR(Snapshot::Write(remainder->Locate(*inventory), port_.pump, visit.wait));
  const std::shared_ptr<const Snapshot> load = SnapshotOf(own_load_);
  if (load != nullptr) RETURN_IF_ERROR(Snapshot::Write(load->Locate(*inventory), port_.pump, visit.wait));
  return load != nullptr;
}

absl::Status Offloader::Confirm(const Wait& wait) {
  pb::Hook hook;
  for (uint32_t view : sink_.UnwrittenViews()) hook.add_shards(view);
  return port_.pump->RunHook(pb::Hook::CONFIRM, wait, std::move(hook)).status();
}

void Offloader::Woken() {
  remainder_ = own_load_ = nullptr;
  node_.base().SetAway(member_, false, false);
}

}  // namespace weightsync
