#include "agent/update/engine_updater.h"

#include "agent/plan/loader_plan.h"
#include "agent/update/rank_digest.h"
#include "common/text.h"

namespace weightsync::update {

using Sending = PieceWriter::Sending;

void EngineUpdater::DropPlan() {
  plan_key_ = 0;
  described_ = {};
  engine_.planned = {};
  DropPrepared();
}

absl::Status EngineUpdater::Replan(const pb::EnginePlan& plan, uint64_t key) {
  DropPlan();
  table_ = {};
  ASSIGN_OR_RETURN(table_, PieceTable::Create(plan, engine_.memory, node_));
  targets_ = {std::vector<std::optional<uint64_t>>(table_.size_with_twins()),
              std::vector<bool>(table_.size())};
  engine_.verifier.Reset(table_.size());
  engine_.planned = table_.Planned(engine_.memory);
  std::vector<std::optional<uint64_t>> salts(engine_.memory.layout->shards.size());
  for (uint32_t i = 0; i < table_.size(); ++i) {
    if (std::optional<uint64_t>& salt = salts[table_.shard_number(i)]; !salt) salt = table_.piece(i).salt;
  }
  blank_digest_ = BlankDigest(engine_.memory, salts);
  plan_key_ = key;
  return absl::OkStatus();
}

pb::RankDigest EngineUpdater::Digest(const pb::Outcome& outcome) const {
  const size_t own = engine_.memory.own_shards();
  uint64_t sum = 0;
  for (uint32_t i = 0; i < table_.size(); ++i) sum += table_.shard_number(i) < own ? target(i) : 0;
  pb::RankDigest digest = blank_digest_;
  digest.set_version(outcome.version());
  if (outcome.has_step()) digest.set_step(outcome.step());
  digest.set_sum(sum);
  return digest;
}

void EngineUpdater::DropPrepared() {
  prepared_ = {};
  decoded_.Reset(0);
}

absl::Status EngineUpdater::FindManifests(Search& search) {
  if (prepared_.version != search.version) {
    prepared_ = {search.version};
    for (const PieceTable::Part& part : table_.parts()) prepared_.manifests.push_back({part.list.get()});
    decoded_.Reset(table_.size());
  }
  distribute::Upstream upstream{node_.peers};
  distribute::CachedSource shared(node_, &upstream.all);
  return distribute::Fetcher({&store_, &node_.subscriptions, &shared})
      .Describe(search, distribute::PointersTo(prepared_.manifests));
}

void EngineUpdater::Prepare(VersionId version, const Wait& wait) {
  if (plan_key_ == 0 || version == described_) return;
  distribute::FetchStats stats;
  Search search{version, table_.interest()->lane, Search::Reader::kTakesFrames, /*fresh=*/false, wait, stats};
  search.may_defer = true;
  FindManifests(search).IgnoreError();
  distribute::Fetcher fetcher({&store_, &node_.subscriptions});
  const auto decode = [&](PieceRequest& request, distribute::Delivery&& delivery) {
    prepared_.decoded = request.number;
    const bool added = decoded_.Add(request.number, std::move(delivery.frames));
    return added ? wait.interrupt.status() : absl::ResourceExhaustedError("");
  };
  for (size_t part = 0; part < table_.parts().size(); ++part) {
    const auto& [list, first] = table_.parts()[part];
    const pb::Manifest* manifest = prepared_.manifests[part].manifest.get();
    if (manifest == nullptr || manifest->fingerprints().empty()) return;
    for (const uint32_t end = std::min(first + list->size(), table_.size()); prepared_.decoded < end;) {
      std::vector<PieceRequest> requests;
      uint32_t next = prepared_.decoded;
      for (; next < end && requests.size() < distribute::kMostRequests; ++next) {
        const std::optional<uint64_t> held = engine_.verifier.held(next);
        const uint64_t target = manifest->fingerprints(static_cast<int>(next - first));
        if (held && held != target && !table_.via_loader(next))
          requests.push_back({list.get(), next - first, next, held, target});
      }
      const absl::Status decoded = fetcher.Get(search, distribute::PointersTo(requests), decode);
      if (!decoded.ok() && !absl::IsResourceExhausted(decoded)) return;
      prepared_.decoded = decoded.ok() ? next : table_.size();
    }
  }
}

Search EngineUpdater::SearchFor(const Round& round) const {
  const VersionId version{round.directive.version(), round.directive.incarnation()};
  const bool fresh = round.held == 0;
  return {version,    table_.interest()->lane, Search::Reader::kTakesLoans, fresh,
          round.wait, round.stats.fetch};
}

absl::StatusOr<bool> EngineUpdater::Describe(const Round& round) {
  Search search = SearchFor(round);
  if (described_ == search.version) return true;
  described_ = {};
  // All but a plain write compare something with the targets first.
  search.may_defer = round.directive.mode() != pb::Round::CHECK && !round.directive.has_audit() &&
                     table_.size() == table_.size_with_twins() && !node_.host_copy.claimed() &&
                     round.rescue == nullptr && !engine_.memory.loads_in_batches();
  RETURN_IF_ERROR(FindManifests(search));
  bool deferred = false;
  for (size_t part = 0; part < table_.parts().size(); ++part) {
    const auto& [list, first] = table_.parts()[part];
    std::shared_ptr<const pb::Manifest>& manifest = prepared_.manifests[part].manifest;
    if (manifest == nullptr) return false;
    const auto targets = targets_.fingerprints.begin() + first;
    std::ranges::copy(manifest->fingerprints(), targets);
    if (!manifest->fingerprints().empty()) continue;
    std::fill_n(targets, list->size(), std::nullopt);
    manifest = nullptr;
    deferred = true;
  }
  if (!deferred) described_ = search.version;
  return true;
}

absl::StatusOr<bool> EngineUpdater::LacksFrozen(const Round& round) {
  RETURN_IF_ERROR(Describe(round).status());
  RETURN_IF_ERROR(Survey(round.wait, /*all=*/true));
  for (uint32_t i = 0; i < table_.size(); ++i) {
    if (table_.frozen(i) && engine_.verifier.held(i) != target(i)) return true;
  }
  return false;
}

absl::StatusOr<pb::Applied> EngineUpdater::Run(const Round& round) {
  const pb::Round& directive = round.directive;
  const bool writes = directive.mode() != pb::Round::CHECK;
  // Under another plan, every piece could verify while the engine held something else.
  if (plan_key_ != directive.plan_key()) return Unavailable(engine_.memory.name, " was not sent its plan.");
  pb::Applied applied;
  ASSIGN_OR_RETURN(const bool described, Describe(round));
  if (!described) {
    *applied.mutable_missing() = MissingPiece(
        absl::StrCat("it in the layout of ", engine_.memory.name,
                     " (a new dtype or format, or another cut of fused tensors, needs a new publish)"),
        round.stats);
    return applied;
  }
  RETURN_IF_ERROR(CheckTwins());
  round.stopwatch.Lap("describe");
  RETURN_IF_ERROR(Survey(round.wait, /*all=*/!writes && directive.verify()));
  round.stopwatch.Lap("survey");

  std::vector<uint32_t> checked;
  for (uint32_t i = 0; i < table_.size(); ++i) {
    if (!writes || !table_.via_loader(i)) checked.push_back(i);
  }
  if (!writes) {
    ASSIGN_OR_RETURN(const std::vector<uint32_t> damaged, FindDamage(round, checked));
    if (!damaged.empty()) applied.mutable_dirty();
    return applied;
  }
  const bool resends = directive.mode() == pb::Round::RESEND && !round.stats.resent;
  std::vector<uint32_t> resent;
  std::vector<uint32_t> pieces;
  for (const uint32_t i : checked) {
    const std::optional<uint64_t>& target = targets_.fingerprints[i];
    if (resends && !table_.frozen(i)) {
      resent.push_back(i);
    } else if (!target || engine_.verifier.held(i) != target ||
               (directive.verify() && !engine_.verifier.proven(i))) {
      pieces.push_back(i);
    }
  }
  PieceWriter writer(context_, round, SearchFor(round));
  RETURN_IF_ERROR(writer.Write(resent, Sending::kWhole));
  RETURN_IF_ERROR(writer.Write(pieces, Sending::kAsHeld));
  round.stats.resent |= resends;
  round.stopwatch.Lap("apply");
  if (!writer.missing()) {
    described_ = {directive.version(), directive.incarnation()};
    RETURN_IF_ERROR(Repair(round, writer, checked));
  }
  if (!writer.missing() && engine_.memory.loads_in_batches()) RETURN_IF_ERROR(Load(round, writer));
  if (const auto& missing = writer.missing()) *applied.mutable_missing() = *missing;
  return applied;
}

absl::Status EngineUpdater::Load(const Round& round, PieceWriter& writer) {
  const RankMemory& memory = engine_.memory;
  const size_t own = memory.own_shards();
  const std::vector<plan::LoaderBatch> batches =
      plan::CutIntoBatches(std::span(memory.layout->shards).subspan(own));
  std::vector<std::vector<uint32_t>> pieces(batches.size());
  for (uint32_t i = 0; i < table_.size(); ++i) {
    if (!table_.via_loader(i)) continue;
    pieces[std::ranges::upper_bound(batches, table_.shard_number(i) - own, {}, &plan::LoaderBatch::end) -
           batches.begin()]
        .push_back(i);
  }
  // Once for all of them, so that caches do not take the room between two.
  const int64_t largest =
      batches.empty() ? 0 : std::ranges::max(batches, {}, &plan::LoaderBatch::bytes).bytes;
  ASSIGN_OR_RETURN(const Grant grant,
                   node_.account.Acquire(Tag::kStaging, "the loader's input in " + memory.name, largest));
  for (size_t batch = 0; batch < batches.size(); ++batch) {
    pb::Hook begin;
    for (uint32_t i = batches[batch].first; i < batches[batch].end; ++i)
      begin.mutable_begin_batch()->add_shards(i);
    RETURN_IF_ERROR(memory.RunHook(std::move(begin), round.wait));
    RETURN_IF_ERROR(writer.WriteForLoader(pieces[batch], round.directive.mode() == pb::Round::RESEND));
    round.stopwatch.Lap("apply");
    if (!writer.missing()) RETURN_IF_ERROR(Repair(round, writer, pieces[batch]));
    if (writer.missing()) return memory.RunHook(window::HookOf(&pb::Hook::mutable_abort_load), round.wait);
    pb::Hook load;
    load.mutable_load_batch()->set_last(batch + 1 == batches.size());
    RETURN_IF_ERROR(memory.RunHook(std::move(load), round.wait));
    round.stopwatch.Lap("load");
  }
  engine_.verifier.Age();
  return absl::OkStatus();
}

absl::Status EngineUpdater::Repair(const Round& round, PieceWriter& writer,
                                   std::span<const uint32_t> pieces) {
  ASSIGN_OR_RETURN(const std::vector<uint32_t> damaged, FindDamage(round, pieces));
  if (damaged.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(writer.Write(damaged, Sending::kRepair));
  round.stopwatch.Lap("repair");
  for (const uint32_t i : damaged) {
    if (writer.missing() || engine_.verifier.held(i) == target(i)) continue;
    return CheckError(engine_.memory.name, " does not hold version ", round.directive.version(), " in ",
                      table_.NameOf(i),
                      ", even after it was sent again. Something else is writing to that memory.");
  }
  return absl::OkStatus();
}

// Fingerprints add over disjoint boxes, so two shards compare however their pieces are cut.
absl::Status EngineUpdater::CheckTwins() const {
  if (table_.size() == table_.size_with_twins()) return absl::OkStatus();
  absl::flat_hash_map<uint32_t, std::pair<const Shard*, uint64_t>> written;  // By view, each with its sum.
  for (uint32_t i = 0; i < table_.size(); ++i) {
    auto& [shard, sum] = written[table_.shard(i).view];
    shard = &table_.shard(i);
    sum += target(i);
  }
  std::map<const Shard*, uint64_t> sums;
  for (uint32_t i = table_.size(); i < table_.size_with_twins(); ++i) sums[&table_.shard(i)] += target(i);
  for (const auto& [twin, sum] : sums) {
    const auto& [shard, expected] = written[twin->view];
    if (sum == expected) continue;
    return LayoutError(
        engine_.memory.name, " holds ", (shard != nullptr ? shard : twin)->name, " and ", twin->name,
        " in the same memory, and the trainer's two tensors differ. Tie them on the trainer, or untie "
        "them on the engine.");
  }
  return absl::OkStatus();
}

absl::Status EngineUpdater::Survey(const Wait& wait, bool all) {
  Pass pass(engine_.memory.pump, wait);
  for (uint32_t i = 0; i < table_.size(); ++i) {
    if (table_.via_loader(i) || (!all && engine_.verifier.held(i))) continue;
    const Piece piece = table_.piece(i);
    RETURN_IF_ERROR(pass.Add(engine_.verifier.Read(i, piece, table_.RegionOf(i, piece))));
  }
  return pass.Finish();
}

absl::StatusOr<std::vector<uint32_t>> EngineUpdater::FindDamage(const Round& round,
                                                                std::span<const uint32_t> pieces) {
  std::vector<uint32_t> damaged;
  // What a loader was given cannot be read again, and to have forgotten it is no failure.
  size_t forgotten = 0;
  for (const uint32_t i : pieces) {
    const std::optional<uint64_t> held = engine_.verifier.held(i);
    targets_.damaged[i] = held != target(i) && (held || !table_.via_loader(i));
    if (held != target(i)) damaged.push_back(i);
    if (!held && table_.via_loader(i)) ++forgotten;
  }
  if (damaged.size() == forgotten || !round.directive.halt()) return damaged;
  return CheckError(engine_.memory.name, " does not hold version ", round.directive.version(), " in ",
                    Counted(std::ssize(damaged), "piece"), ", the first being ",
                    table_.NameOf(damaged.front()), ", and spec.checker.onFailure is Halt.");
}

}  // namespace weightsync::update
