#include "agent/update/offloader.h"

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"

namespace weightsync::update {
namespace {

// The subjects that updates write, or the others. A view of a weight comes back with that weight.
audit::Inventory FilterBySynced(audit::Inventory inventory, bool synced) {
  std::erase_if(inventory.subjects,
                [&](const audit::Subject& subject) { return subject.synced != synced || !subject.scramble; });
  return inventory;
}

std::shared_ptr<const audit::Snapshot> SnapshotOf(const std::shared_ptr<OffloadCache::Item>& item) {
  return item == nullptr ? nullptr : item->load();
}

absl::StatusOr<uint64_t> ContentKey(const audit::Inventory& inventory,
                                    const std::shared_ptr<window::Pump>& pump, const Wait& wait) {
  std::atomic<uint64_t> sum = 0;
  Pass pass(pump, wait);
  for (const audit::Subject& subject : inventory.subjects) {
    const Shard& shard = subject.shard();
    const uint64_t salt = plan::HashText(shard.ToMessage().SerializeAsString(), subject.number);
    RETURN_IF_ERROR(window::AddToSum(pass, subject.number, shard, shard.box, salt, sum));
  }
  RETURN_IF_ERROR(pass.Finish());
  return sum.load();
}

}  // namespace

Offloader::Offloader(const EngineServices& services, uint64_t member, const pb::Join& join,
                     audit::Engine& engine, const EngineUpdater& updater, const Spec& spec)
    : services_(services),
      member_(member),
      group_(join.group()),
      engine_(engine),
      updater_(updater),
      has_slept_(join.offloaded()) {
  // The node's trainer ranks must keep their store from the next publish on.
  if (Keeps(spec)) ClaimPieces(0, Need::kCopy).IgnoreError();
}

Offloader::~Offloader() { host_copy_.Leave(member_, Clock::now() + services_.node.peers.timeout()); }

bool Offloader::Keeps(const Spec& spec) const {
  const Spec::KeepBase keep = spec.KeepBaseOf(group_);
  return keep == Spec::KeepBase::kAlways ||
         (keep == Spec::KeepBase::kAuto &&
          (has_slept_ || claimed_ || memory_.loads_in_batches() || host_copy_.claimed()));
}

absl::Status Offloader::ClaimPieces(uint64_t version, Need need) {
  claimed_ = true;
  return host_copy_.AddClaim(member_, updater_.table().interest(), version,
                             services_.node.account.For(need).Near(memory_.numa_node));
}

absl::Status Offloader::Claim(const Spec& spec, uint64_t version, bool waking) {
  if (!Keeps(spec) && !(waking && claimed_)) {
    Unclaim();
    return memory_.loads_in_batches() ? SpecError("keepBase is Never, so the loader's tensors come whole.")
                                      : absl::OkStatus();
  }
  absl::Status claimed = ClaimPieces(version, Need::kCopy);
  // What goes to a loader cannot be read from the engine.
  if (memory_.loads_in_batches()) host_copy_.SetUse(member_, waking ? asleep_ : HostCopy::Use::kLoading);
  return claimed;
}

void Offloader::Unclaim() {
  if (std::exchange(claimed_, false)) host_copy_.Drop(member_);
}

void Offloader::MarkAwake() {
  if (claimed_) host_copy_.SetUse(member_, HostCopy::Use::kAwake);
}

void Offloader::OnUpdated() {
  remainder_ = own_load_ = nullptr;
  MarkAwake();
}

absl::Status Offloader::ReserveStore(Need need) {
  const auto is_local = [&](const PieceTable::Part& part) {
    return part.list->source() == services_.node.peers.self();
  };
  return std::ranges::any_of(updater_.table().parts(), is_local) ? services_.store.ReserveForEngines(need)
                                                                 : absl::OkStatus();
}

absl::Status Offloader::FillHostCopy(uint64_t version, const Wait& wait, absl::Status& refusal) {
  if (!claimed_) return absl::OkStatus();
  refusal = ReserveStore(Need::kCopy);
  absl::Status filled = refusal.ok() ? Fill(version, /*stale_too=*/false, wait).status() : absl::OkStatus();
  // Damage is for verification to find and to mend.
  return absl::IsDataLoss(filled) ? absl::OkStatus() : filled;
}

absl::StatusOr<int64_t> Offloader::Fill(uint64_t version, bool stale_too, const Wait& wait) {
  const PieceTable& table = updater_.table();
  const std::shared_ptr<const HostCopy::PieceSet> copy = host_copy_.PiecesOf(member_);
  int64_t bytes = 0;
  absl::flat_hash_set<uint64_t> read;  // Of those that are tied.
  Pass pass(memory_.pump, wait);
  for (uint32_t i = 0; i < table.size(); ++i) {
    const PieceRequest request = table.RequestFor(i);
    const uint64_t target = updater_.target(i);
    const bool local = request.list->source() == services_.node.peers.self();
    store::StoredPiece* const stored = local || copy == nullptr ? nullptr : copy->Find(request.id());
    const std::optional<uint64_t> has = stored != nullptr ? stored->fingerprint() : std::nullopt;
    if (has == target || (has && !stale_too)) continue;
    const Piece piece = table.piece(i);
    if (local && services_.store.Holds(piece, target, version)) continue;
    const bool unreadable = table.via_loader(i) || (!local && stored == nullptr);
    if (unreadable && stale_too) {
      return BudgetError("the node of ", memory_.name, " has no copy of ", table.NameOf(i),
                         table.via_loader(i) ? ", which its loader was given" : "",
                         ". Make room for the base, and call update once more before the offload. ",
                         services_.node.account.ledger.Refusal(services_.node.account.sync));
    }
    if (unreadable || (table.tied(i) && !read.insert(piece.id).second)) continue;
    bytes += piece.bytes();
    const auto adopt = [&, i, target, stored](const Contents& contents) {
      if (contents.fingerprint != target) {
        return CheckError(
            memory_.name, " no longer holds version ", version, " in ", table.NameOf(i),
            ", and its node has no other copy. Call update before the engine gives its memory up.");
      }
      stored != nullptr ? stored->Adopt(contents.view, target)
                        : services_.store.Adopt(table.piece(i), contents.view, version);
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(
        pass.Add(Step::Read(table.RegionOf(i, piece), Step::Keys{piece.box.offset, piece.salt}, adopt)));
  }
  RETURN_IF_ERROR(pass.Finish());
  return bytes;
}

absl::StatusOr<std::shared_ptr<OffloadCache::Item>> Offloader::Save(const audit::Inventory& inventory,
                                                                    bool until_version, const Wait& wait,
                                                                    int64_t& copied) {
  ASSIGN_OR_RETURN(const uint64_t key, ContentKey(inventory, memory_.pump, wait));
  std::shared_ptr<OffloadCache::Item> item = services_.offloads.Get(key, until_version);
  if (item->load() != nullptr) return item;
  const std::string owner = "what " + memory_.name + " has offloaded";
  ASSIGN_OR_RETURN(const auto snapshot, audit::Snapshot::Take(services_.node.account, Tag::kOffload, owner,
                                                              inventory, memory_.pump, wait));
  item->store(snapshot);
  copied += snapshot->bytes();
  return item;
}

absl::StatusOr<Offloader::Secured> Offloader::Offload(uint64_t held, const pb::Outcome& newest, bool own_load,
                                                      RankCall& call, const Wait& wait) {
  const Spec& spec = call.spec();
  const bool keeps = spec.KeepBaseOf(group_) != Spec::KeepBase::kNever;
  const bool stored = newest.kind() == pb::Outcome::STORED;
  absl::Cleanup undo = [this, claimed_before = claimed_] { claimed_before ? MarkAwake() : Unclaim(); };
  asleep_ = stored ? HostCopy::Use::kAsleep : HostCopy::Use::kRelying;
  // First, so that what is saved does not evict what the engine is to wake from.
  if (keeps) {
    claimed_ = true;
    host_copy_.Protect(member_, asleep_);
  }
  ASSIGN_OR_RETURN(const audit::Inventory inventory, engine_.List(spec, audit::Purpose::kOffload, wait));
  int64_t saved = 0;
  const audit::Inventory unsynced = FilterBySynced(inventory, /*synced=*/false);
  ASSIGN_OR_RETURN(std::shared_ptr<OffloadCache::Item> remainder,
                   Save(unsynced, /*until_version=*/false, wait, saved));
  // A start-up audit needs the engine's own load even when there is a version.
  const bool audited = own_load && spec.audit == Spec::Audit::kStartup;
  std::shared_ptr<OffloadCache::Item> load;
  if (audited || (own_load && keeps && newest.version() == 0)) {
    ASSIGN_OR_RETURN(
        load, Save(FilterBySynced(inventory, /*synced=*/true), /*until_version=*/!audited, wait, saved));
  }

  Secured secured;
  pb::Report& report = secured.report;
  const bool planned = held != 0 && updater_.described().number == held;
  if (keeps && planned) RETURN_IF_ERROR(ReserveStore(Need::kRequired));
  absl::StatusOr<int64_t> copied = 0;
  const Need need = stored ? Need::kCopy : Need::kRequired;
  if (const absl::Status claimed = keeps ? ClaimPieces(held, need) : absl::OkStatus(); !claimed.ok()) {
    copied = claimed;
  } else if (keeps && planned) {
    const auto pin = host_copy_.Pin(updater_.described(), wait);
    copied = Fill(held, /*stale_too=*/host_copy_.passed() <= held, wait);
    if (copied.ok()) secured.version = held;
  }
  if (stored && absl::IsResourceExhausted(copied.status())) {
    call.Explain(pb::Reason::BUDGET, absl::StrCat("The weights will come whole from the trainer's nodes: ",
                                                  copied.status().message()));
  } else {
    RETURN_IF_ERROR(copied.status());
  }
  RETURN_IF_ERROR(engine_.KeepSpare(unsynced, wait));

  std::move(undo).Cancel();
  remainder_ = std::move(remainder);
  own_load_ = std::move(load);
  has_slept_ = true;
  report.set_version(held);
  report.set_wire_bytes(copied.value_or(0));
  report.set_saved_bytes(saved);
  report.set_mode(report.wire_bytes() > 0 ? "full" : "none");
  report.set_verified("no");
  report.set_elements(updater_.table().elements());
  return secured;
}

bool Offloader::HoldOwnLoad() {
  std::shared_ptr<const audit::Snapshot> load = SnapshotOf(own_load_);
  if (load == nullptr) return false;
  own_load_ = std::make_shared<OffloadCache::Item>();
  own_load_->store(std::move(load));
  return true;
}

absl::StatusOr<bool> Offloader::Wake(const Spec& spec, const Wait& wait) {
  engine_.verifier.Forget();
  const std::shared_ptr<const audit::Snapshot> remainder = SnapshotOf(remainder_);
  if (remainder == nullptr) {
    RETURN_IF_ERROR(memory_.RunHook(window::HookOf(&pb::Hook::mutable_recover), wait));
    return false;
  }
  ASSIGN_OR_RETURN(const audit::Inventory inventory, engine_.List(spec, audit::Purpose::kOffload, wait));
  RETURN_IF_ERROR(audit::Snapshot::Write(remainder->Locate(inventory), memory_.pump, wait));
  const std::shared_ptr<const audit::Snapshot> load = SnapshotOf(own_load_);
  if (load != nullptr) RETURN_IF_ERROR(audit::Snapshot::Write(load->Locate(inventory), memory_.pump, wait));
  return load != nullptr;
}

absl::Status Offloader::Confirm(const Wait& wait) {
  pb::Hook hook;
  hook.mutable_confirm()->mutable_shards()->Add(engine_.planned.unwritten.begin(),
                                                engine_.planned.unwritten.end());
  return memory_.RunHook(std::move(hook), wait);
}

}  // namespace weightsync::update
