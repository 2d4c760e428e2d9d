#include "agent/sync/sink.h"

#include "absl/container/flat_hash_set.h"
#include "agent/sync/receipt.h"
#include "common/text.h"

namespace weightsync {
namespace {

std::vector<const Piece*> PiecesOf(const std::vector<Sink::Entry*>& entries) {
  std::vector<const Piece*> pieces;
  pieces.reserve(entries.size());
  for (const Sink::Entry* entry : entries) pieces.push_back(&entry->piece);
  return pieces;
}

}  // namespace

absl::Status Sink::Replan(const pb::SinkPlan& plan, uint64_t key) {
  DropPlan();
  peers_.clear();
  entries_.clear();
  twins_.clear();
  base_ = nullptr;
  described_ = 0;
  DropPrepared();
  for (const std::string& address : plan.sources())
    peers_.push_back({address, context_.dial(address), address == context_.node});
  for (const auto& [messages, entries] :
       {std::pair(&plan.pieces(), &entries_), std::pair(&plan.twins(), &twins_)}) {
    for (const pb::SinkPiece& message : *messages) {
      Piece piece(message.piece());
      absl::StatusOr<Region> region = port_.RegionOf(message.shard(), piece.box);
      if (!region.ok()) return region.status();
      if (message.source() >= peers_.size())
        return Unavailable("the plan for ", port_.name, " lacks a source.");
      entries->push_back({std::move(piece), *std::move(region), message.source(), message.frozen(),
                          peers_[message.source()].local,
                          port_.streams() && message.shard() >= port_.own_shards()});
    }
  }
  verifier_.Reset(entries_.size());
  absl::flat_hash_map<uint64_t, Entry*> first;
  first.reserve(entries_.size());
  for (Entry& entry : entries_) {
    if (const auto [other, added] = first.try_emplace(entry.piece.id, &entry); !added)
      entry.tied = other->second->tied = true;
  }

  auto needs = std::make_shared<Needs>();
  needs->lane = port_.layout->hash;
  std::vector<Salted> written;
  for (const Entry& entry : entries_) {
    written.push_back({entry.region.shard, entry.piece.salt});
    const Peer& peer = peers_[entry.source];
    if (entry.local) continue;
    Need& need = needs->by_source[peer.address];
    need.supplier = peer.supplier;
    need.pieces.push_back(entry.piece);
    need.widths.push_back(entry.region.dtype.width);
    needs->bytes += WholeFrameBytes(entry.region.bytes());
  }
  needs_ = std::move(needs);
  blank_receipt_ = BlankReceipt(port_, written);
  plan_key_ = key;
  return absl::OkStatus();
}

void Sink::Reached(uint64_t version, Tally& tally) {
  const uint64_t before = std::exchange(reached_, version);
  if (before != 0 && before != version) tally.silent_feeder = context_.inbox.Bypassed(before);
  context_.inbox.Follow(member_, needs_, version);
}

pb::Receipt Sink::Receipt(const pb::Outcome& outcome) const {
  const size_t own = port_.own_shards();
  uint64_t sum = 0;
  for (const Entry& entry : entries_) sum += entry.region.shard < own ? entry.target : 0;
  pb::Receipt receipt = blank_receipt_;
  receipt.set_version(outcome.version());
  if (outcome.has_step()) receipt.set_step(outcome.step());
  receipt.set_sum(sum);
  return receipt;
}

int64_t Sink::elements() const {
  int64_t sum = 0;
  for (const Entry& entry : entries_) sum += entry.piece.box.elements();
  return sum;
}

absl::flat_hash_set<uint32_t> Sink::TrainedShards() const {
  absl::flat_hash_set<uint32_t> shards;
  for (const Entry& entry : entries_) {
    if (plan_key_ != 0 && !entry.frozen) shards.insert(entry.region.shard);
  }
  return shards;
}

std::vector<uint32_t> Sink::UnwrittenViews() const {
  if (plan_key_ == 0) return {};
  const std::vector<Shard>& shards = port_.layout->shards;
  std::vector<bool> written(shards.size());
  for (const Entry& entry : entries_) written[shards[entry.region.shard].view] = true;
  std::vector<uint32_t> views;
  for (uint32_t i = 0; i < shards.size(); ++i) {
    if (shards[i].view == i && !written[i] && shards[i].box.elements() > 0 && !port_.IsLoaders(shards[i]))
      views.push_back(i);
  }
  return views;
}

StoredPiece* Sink::Stored(const Entry& entry) const {
  if (base_ == nullptr || entry.local) return nullptr;
  const auto found = base_->find(entry.piece.id);
  return found == base_->end() ? nullptr : found->second.get();
}

Sink::Job Sink::JobFor(const pb::Round& round, const Snapshot* rescue, const Wait& wait, Tally& tally) const {
  return {round, rescue, wait, tally,
          Ways(context_.sync, context_.node, context_.dial_relay, round, port_.layout->hash, tally.mishaps)};
}

absl::StatusOr<bool> Sink::LacksBase(const pb::Round& round, const Wait& wait, Tally& tally) {
  Job job = JobFor(round, nullptr, wait, tally);
  RETURN_IF_ERROR(Describe(job));
  RETURN_IF_ERROR(Survey(job, /*all=*/true));
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (entries_[i].frozen && verifier_.held(i) != entries_[i].target) return true;
  }
  return false;
}

std::string Sink::NameOf(const Entry& entry) const {
  return port_.layout->shards[entry.region.shard].name + ToString(entry.piece.box);
}

absl::StatusOr<pb::Done> Sink::Run(const pb::Round& round, const Snapshot* rescue, const Wait& wait,
                                   Tally& tally) {
  // Under another plan, every piece could verify while the engine held something else.
  if (plan_key_ != round.plan_key()) return Unavailable(port_.name, " was not sent its plan.");
  Job job = JobFor(round, rescue, wait, tally);
  RETURN_IF_ERROR(Describe(job));
  if (!job.done.missing().empty()) return job.done;
  RETURN_IF_ERROR(CheckTwins());
  tally.stopwatch.Lap("describe");
  RETURN_IF_ERROR(Survey(job, /*all=*/!round.write() && round.verify()));
  tally.stopwatch.Lap("survey");

  std::vector<size_t> checked;
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (!round.write() || !entries_[i].streamed) checked.push_back(i);
  }
  if (!round.write()) {
    const absl::StatusOr<std::vector<size_t>> damaged = FindDamage(job, checked);
    if (!damaged.ok()) return damaged.status();
    job.done.set_dirty(!damaged->empty());
    return job.done;
  }

  const bool whole = round.whole() && !tally.resent;
  std::vector<size_t> resent;
  std::vector<size_t> pieces;
  for (size_t i : checked) {
    if (whole && !entries_[i].frozen) {
      resent.push_back(i);
    } else if (entries_[i].deferred || verifier_.held(i) != entries_[i].target ||
               (round.verify() && !verifier_.proven(i))) {
      pieces.push_back(i);
    }
  }
  if (!resent.empty()) RETURN_IF_ERROR(Apply(job, resent, Sending::kWhole));
  RETURN_IF_ERROR(Apply(job, pieces, Sending::kAsHeld));
  tally.resent |= whole;
  tally.stopwatch.Lap("apply");
  if (!job.done.missing().empty()) return job.done;
  described_ = round.version();
  RETURN_IF_ERROR(Mend(job, checked));
  if (port_.streams() && job.done.missing().empty()) RETURN_IF_ERROR(Load(job));
  return job.done;
}

absl::Status Sink::Mend(Job& job, const std::vector<size_t>& pieces) {
  const absl::StatusOr<std::vector<size_t>> damaged = FindDamage(job, pieces);
  if (!damaged.ok() || damaged->empty()) return damaged.status();
  RETURN_IF_ERROR(Apply(job, *damaged, Sending::kRepair));
  job.tally.stopwatch.Lap("repair");
  if (!job.done.missing().empty()) return absl::OkStatus();
  for (size_t index : *damaged) {
    if (verifier_.held(index) == entries_[index].target) continue;
    return CheckError(port_.name, " does not hold version ", job.round.version(), " in ",
                      NameOf(entries_[index]),
                      ", even after it was sent again. Something else is writing to that memory.");
  }
  return absl::OkStatus();
}

std::vector<std::vector<Sink::Entry*>> Sink::EntriesBySource() {
  std::vector<std::vector<Entry*>> by_source(peers_.size());
  for (std::vector<Entry>* entries : {&entries_, &twins_}) {
    for (Entry& entry : *entries) by_source[entry.source].push_back(&entry);
  }
  return by_source;
}

void Sink::DropPrepared() {
  prepared_ = {};
  decoded_.Reset(0);
}

void Sink::Prepare(uint64_t version, const Wait& wait) {
  if (plan_key_ == 0 || version == described_) return;
  const uint64_t incarnation = context_.history.IncarnationOf(version);
  if (prepared_.version != version || prepared_.incarnation != incarnation) {
    prepared_ = {version, incarnation};
    decoded_.Reset(entries_.size());
  }
  std::vector<pb::Description>& descriptions = prepared_.descriptions;
  if (descriptions.size() < peers_.size()) {
    const std::vector<std::vector<Entry*>> by_source = EntriesBySource();
    for (size_t source = descriptions.size(); source < peers_.size(); ++source) {
      auto described = peers_[source].Describe(context_.sync, version, PiecesOf(by_source[source]),
                                               /*may_defer=*/true, wait);
      if (!described.ok() || (!described->deferred() && described->fingerprints().empty())) return;
      descriptions.push_back(*std::move(described));
    }
  }
  if (prepared_.decoded == entries_.size() || std::ranges::any_of(descriptions, &pb::Description::deferred))
    return;

  std::vector<int> next(peers_.size());
  for (size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    const uint64_t target = descriptions[entry.source].fingerprints(next[entry.source]++);
    const std::optional<uint64_t> held = verifier_.held(i);
    if (i < prepared_.decoded || entry.streamed || !held || held == target) continue;
    prepared_.decoded = i;
    auto route = FindRoute(entry, version, held, target, wait, [] {});
    if (!wait.interrupt.status().ok()) return;
    if (route && !decoded_.Add(i, *std::move(route))) break;
  }
  prepared_.decoded = entries_.size();
}

absl::Status Sink::Describe(Job& job) {
  if (described_ == job.round.version()) return absl::OkStatus();
  described_ = 0;
  // All but a plain write compare something with the targets first.
  const bool may_defer = job.round.write() && !job.round.has_audit() && twins_.empty() && base_ == nullptr &&
                         job.rescue == nullptr && !port_.streams();
  bool deferred = false;
  const uint64_t version = job.round.version();
  if (prepared_.version != version || prepared_.incarnation != context_.history.IncarnationOf(version))
    DropPrepared();
  std::vector<pb::Description> known = std::exchange(prepared_.descriptions, {});
  const std::vector<std::vector<Entry*>> by_source = EntriesBySource();
  for (size_t source = 0; source < peers_.size(); ++source) {
    const std::vector<Entry*>& entries = by_source[source];
    if (entries.empty()) continue;
    const absl::StatusOr<pb::Description> targets =
        source < known.size() && (may_defer || !known[source].deferred())
            ? std::move(known[source])
            : job.ways.Describe(peers_[source], PiecesOf(entries), may_defer, job.wait);
    if (!targets.ok()) return targets.status();
    for (Entry* entry : entries) entry->deferred = targets->deferred();
    deferred |= targets->deferred();
    if (targets->deferred()) continue;
    if (targets->fingerprints().empty()) {
      job.done.set_missing(
          absl::StrCat("it in the layout of ", port_.name, " (a new dtype needs a new publish)"));
      return absl::OkStatus();
    }
    for (size_t i = 0; i < entries.size(); ++i)
      entries[i]->target = targets->fingerprints(static_cast<int>(i));
  }
  if (!deferred) described_ = job.round.version();
  return absl::OkStatus();
}

// Fingerprints add over disjoint boxes, so two shards compare however their pieces are cut.
absl::Status Sink::CheckTwins() const {
  if (twins_.empty()) return absl::OkStatus();
  const std::vector<Shard>& shards = port_.layout->shards;
  absl::flat_hash_map<uint32_t, std::pair<uint32_t, uint64_t>> written;  // By view: the shard, and its sum.
  for (const Entry& entry : entries_) {
    auto& [shard, sum] = written[shards[entry.region.shard].view];
    shard = entry.region.shard;
    sum += entry.target;
  }
  std::map<uint32_t, uint64_t> sums;
  for (const Entry& twin : twins_) sums[twin.region.shard] += twin.target;
  for (const auto& [twin, sum] : sums) {
    const auto& [shard, expected] = written[shards[twin].view];
    if (sum == expected) continue;
    return LayoutError(
        port_.name, " holds ", shards[shard].name, " and ", shards[twin].name,
        " in the same memory, and the trainer's two tensors differ. Tie them on the trainer, or untie "
        "them on the engine.");
  }
  return absl::OkStatus();
}

absl::Status Sink::Survey(Job& job, bool all) {
  Pass pass(port_.pump, job.wait);
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (!entries_[i].streamed && (all || !verifier_.held(i)))
      RETURN_IF_ERROR(pass.Add(verifier_.Read(i, entries_[i].piece, entries_[i].region)));
  }
  return pass.Finish();
}

absl::StatusOr<std::vector<size_t>> Sink::FindDamage(const Job& job, const std::vector<size_t>& pieces) {
  std::vector<size_t> damaged;
  size_t unknown =
      0;  // What a loader was given cannot be read again, and to have forgotten it is no failure.
  for (size_t i : pieces) {
    const std::optional<uint64_t> held = verifier_.held(i);
    entries_[i].damaged = held != entries_[i].target && (held || !entries_[i].streamed);
    if (held != entries_[i].target) damaged.push_back(i);
    if (!held && entries_[i].streamed) ++unknown;
  }
  if (damaged.size() == unknown || !job.round.halt()) return damaged;
  return CheckError(port_.name, " does not hold version ", job.round.version(), " in ",
                    Counted(std::ssize(damaged), "piece"), ", the first being ",
                    NameOf(entries_[damaged.front()]), ", and spec.checker.onFailure is Halt.");
}

}  // namespace weightsync
