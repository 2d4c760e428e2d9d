// How a sink gets the frames for its pieces, and writes them.

#include "agent/sync/apply.h"
#include "agent/sync/live_copy.h"
#include "agent/sync/sink.h"

namespace weightsync {
namespace {

// Also how late a rank that waits for its depot sees that its call has failed.
constexpr std::chrono::milliseconds kDepotSlice(50);

int64_t WireBytes(const Sink::Entry& entry, int64_t bytes) {
  return entry.delta_size && !entry.damaged ? *entry.delta_size : bytes;
}

}  // namespace

std::optional<std::vector<Frame>> Sink::FindRoute(const Entry& entry, uint64_t version,
                                                  std::optional<uint64_t> held, uint64_t target,
                                                  const Wait& wait,
                                                  const std::function<void()>& before_waiting) const {
  auto route = entry.local ? context_.own_deltas.Route(entry.piece.id, held, target)
                           : context_.inbox.Take(peers_[entry.source].address, version, entry.piece.id, held,
                                                 target, wait, before_waiting);
  // A repair must not replay the delta that it may be repairing.
  if (!route || (!held && route->size() != 1) ||
      !CheckRoute(*route, entry.piece, entry.region.dtype.width, held, target).ok())
    return std::nullopt;
  return route;
}

absl::StatusOr<bool> Sink::WriteNearby(Job& job, Pass& pass, size_t index, Sending sending,
                                       const Pace& pace) {
  const Entry& entry = entries_[index];
  const uint64_t version = job.round.version();
  const std::optional<uint64_t> held = sending == Sending::kAsHeld ? verifier_.held(index) : std::nullopt;
  const auto written = [](const absl::Status& status) {
    return status.ok() ? absl::StatusOr<bool>(true) : status;
  };
  const auto write = [&](std::vector<Frame> route) {
    CountWire(job, entry, SizeOf(route));
    return written(Write(job, pass, index, std::move(route)));
  };
  if (std::vector<Frame> route = decoded_.Take(index);
      held && CheckRoute(route, entry.piece, entry.region.dtype.width, held, entry.target).ok()) {
    return write(std::move(route));
  }
  const auto flush = [&] { pass.Flush().IgnoreError(); };
  if (auto route = FindRoute(entry, version, held, entry.target, {pace.due(), job.wait.interrupt}, flush))
    return write(*std::move(route));

  const bool lends = sending == Sending::kAsHeld || sending == Sending::kWhole;
  if (entry.local) {
    const Origin& origin = context_.origin;
    const std::shared_ptr<const BlockSet> blocks = origin.blocks();
    const StoredBlock* block = blocks->Holding(entry.piece);
    if (!lends || block == nullptr || block->dtype.width != entry.region.dtype.width ||
        (pass.gpu() != nullptr && origin.ServesOnDevice(*block))) {
      return false;
    }
    std::optional<Loan> loan = origin.Lend(*block, entry.piece, entry.target, version);
    if (!loan) return false;
    loan->delta = origin.ChangedDensely(entry.piece.id, held);
    return written(WriteLoan(job, pass, index, *loan));
  }

  const StoredPiece* stored = Stored(entry);
  // Nothing but the base can have damaged what no engine has touched yet.
  if (stored == nullptr || (entry.streamed && entry.damaged)) return false;
  if (job.base_hold == nullptr) job.base_hold = context_.base.Hold(version, job.wait);
  if (lends && stored->fingerprint() == entry.target)
    return written(WriteLoan(job, pass, index, {stored->view().AsConst(), stored->bytes()}));
  const std::optional<Frame> whole = stored->Read(entry.target);
  return whole ? write({*whole}) : false;
}

absl::Status Sink::WriteLoan(Job& job, Pass& pass, size_t index, const Loan& loan) {
  const Entry& entry = entries_[index];
  Step check = verifier_.Read(index, entry.piece, entry.region);
  Step write = Step::With(list::Op::kWrite, std::move(check.region), loan.view, loan.arena);
  write.TakeCheck(check);
  job.lent.emplace_back(index, loan.delta);
  return pass.Add(std::move(write));
}

std::vector<size_t> Sink::SettleLoans(Job& job) {
  std::vector<size_t> failed;
  for (const auto& [index, delta] : std::exchange(job.lent, {})) {
    Entry& entry = entries_[index];
    if (verifier_.held(index) != entry.target) {
      failed.push_back(index);
      continue;
    }
    CountWire(job, entry, WholeFrameBytes(entry.region.bytes()));
    CountWrite(job, entry, delta);
  }
  return failed;
}

absl::Status Sink::WriteLive(Job& job, Pass& pass, std::vector<size_t>& pieces, bool whole) {
  const std::shared_ptr<const BlockSet> blocks = context_.origin.blocks();
  std::vector<Peer::Want> wants;
  std::vector<size_t> places;  // Of each want, in `pieces`.
  for (size_t place = 0; place < pieces.size(); ++place) {
    const Entry& entry = entries_[pieces[place]];
    const StoredBlock* block = entry.local ? blocks->Holding(entry.piece) : nullptr;
    if (block == nullptr || Origin::Stores(*block) ||
        (pass.gpu() != nullptr && context_.origin.ServesOnDevice(*block)))
      continue;
    wants.push_back({&entry.piece, entry.region.dtype.width,
                     whole ? std::nullopt : verifier_.held(pieces[place]),
                     entry.deferred ? std::nullopt : std::optional(entry.target)});
    places.push_back(place);
  }
  constexpr size_t kWritten = SIZE_MAX;
  const auto write = [&](size_t want, uint64_t target, const Loan* loan) {
    const size_t index = std::exchange(pieces[places[want]], kWritten);
    entries_[index].target = target;
    entries_[index].deferred = false;
    return loan != nullptr ? WriteLoan(job, pass, index, *loan) : Write(job, pass, index, {});
  };
  RETURN_IF_ERROR(CopyLive(context_.origin, context_.account.Near(port_.numa_node), job.round.version(),
                           wants, port_.pump->window().slot_bytes(), pass, job.wait, write));
  std::erase(pieces, kWritten);
  return absl::OkStatus();
}

absl::Status Sink::Apply(Job& job, const std::vector<size_t>& pieces, Sending sending) {
  const bool whole = sending != Sending::kAsHeld;
  Pass pass(port_.pump, job.wait);
  std::vector<size_t> unstaged;
  job.counted.clear();
  Pace staging(pieces.size(), job.wait.deadline);
  for (size_t index : pieces) {
    const absl::StatusOr<bool> written =
        entries_[index].deferred ? false : WriteNearby(job, pass, index, sending, staging);
    if (!written.ok()) return written.status();
    *written ? staging.Count() : unstaged.push_back(index);
  }
  if (sending == Sending::kAsHeld || sending == Sending::kWhole)
    RETURN_IF_ERROR(WriteLive(job, pass, unstaged, whole));

  std::vector<Fetching> fetches = ListFetches(unstaged, whole);
  // What a repair mends may have come from a relay.
  const bool relayed = sending != Sending::kRepair;
  if (relayed && job.round.share()) RETURN_IF_ERROR(Share(job, pass, fetches));
  size_t wants = 0;
  for (const Fetching& fetch : fetches) wants += fetch.wants.size();
  Pace pace(wants, job.wait.deadline);
  for (Fetching& fetch : fetches) {
    if (job.done.missing().empty()) RETURN_IF_ERROR(Fetch(job, pass, fetch, relayed ? &pace : nullptr));
  }
  RETURN_IF_ERROR(pass.Finish());
  const std::vector<size_t> failed = SettleLoans(job);
  return failed.empty() ? absl::OkStatus() : Apply(job, failed, Sending::kFramed);
}

std::vector<Sink::Fetching> Sink::ListFetches(const std::vector<size_t>& pieces, bool whole) const {
  std::vector<Fetching> fetches(peers_.size());
  absl::flat_hash_map<std::pair<uint64_t, std::optional<uint64_t>>, size_t> numbers;
  for (size_t index : pieces) {
    const Entry& entry = entries_[index];
    // Ranks start at different nodes, so that they do not all queue at the first. Those of one lane start
    // alike, so that each asks its relay for what is just arriving there.
    Fetching& fetch = fetches[(entry.source + port_.layout->hash % peers_.size()) % peers_.size()];
    fetch.source = &peers_[entry.source];
    const std::optional<uint64_t> held = whole ? std::nullopt : verifier_.held(index);
    const auto [number, added] = numbers.try_emplace({entry.piece.id, held}, fetch.wants.size());
    if (added) {
      fetch.wants.push_back({&entry.piece, entry.region.dtype.width, held,
                             entry.deferred ? std::nullopt : std::optional(entry.target)});
      fetch.places.emplace_back();
    }
    fetch.places[number->second].push_back(index);
  }
  std::erase_if(fetches, [](const Fetching& fetch) { return fetch.wants.empty(); });
  return fetches;
}

absl::Status Sink::Share(Job& job, Pass& pass, std::vector<Fetching>& fetches) {
  const auto is_shared = [](const Fetching& fetch) {
    return !fetch.source->local && fetch.wants.front().target.has_value();
  };
  std::vector<Depot::Batch> batches;
  for (const Fetching& fetch : fetches) {
    if (is_shared(fetch)) batches.push_back({fetch.source, fetch.wants});
  }
  const Berth berth{pass.gpu(), nullptr, job.tally.detour};
  const std::unique_ptr<Depot::Order> order = context_.depot.Place(
      job.ways, std::move(batches), job.wait.deadline, pass.gpu() != nullptr ? &berth : nullptr);

  for (Fetching& fetch : fetches) {
    if (!is_shared(fetch)) continue;
    Fetching rest{fetch.source};
    for (size_t i = 0; i < fetch.wants.size(); ++i) {
      const Peer::Want& want = fetch.wants[i];
      const uint64_t target = want.target.value_or(0);
      const auto find = [&](Time until) {
        return context_.depot.Find(job.round.version(), job.ways.lane(), want.piece->id, want.held, target,
                                   until);
      };
      Depot::Found found = find(Time());
      while (found.state == Depot::Found::kPending && Clock::now() < job.wait.deadline) {
        RETURN_IF_ERROR(job.wait.interrupt.status());
        RETURN_IF_ERROR(pass.Flush());
        found = find(Clock::now() + kDepotSlice);
      }
      if (!found.route || !CheckRoute(*found.route, *want.piece, want.width, want.held, target).ok()) {
        rest.wants.push_back(want);
        rest.places.push_back(fetch.places[i]);
        continue;
      }
      job.tally.wire_bytes += WireBytes(entries_[fetch.places[i].front()], SizeOf(*found.route));
      for (size_t index : fetch.places[i]) RETURN_IF_ERROR(Write(job, pass, index, *found.route));
    }
    fetch = std::move(rest);
  }
  std::erase_if(fetches, [](const Fetching& fetch) { return fetch.wants.empty(); });
  return absl::OkStatus();
}

absl::Status Sink::Fetch(Job& job, Pass& pass, Fetching& fetch, Pace* pace) {
  const Berth berth{pass.gpu(), [&pass] { return pass.Flush(); }, job.tally.detour};
  const auto write = [&](size_t want, const absl::StatusOr<std::vector<Frame>>& route) {
    if (!route.ok()) {
      return Prefixed(absl::StrCat(NameOf(entries_[fetch.places[want].front()]), " from the agent at ",
                                   fetch.source->address),
                      route.status());
    }
    job.tally.wire_bytes += WireBytes(entries_[fetch.places[want].front()], SizeOf(*route));
    const Peer::Want& answered = fetch.wants[want];
    const bool missing = route->empty() && (!answered.target || answered.target != answered.held);
    for (size_t index : fetch.places[want]) {
      entries_[index].target = answered.target.value_or(0);
      entries_[index].deferred = false;
      RETURN_IF_ERROR(missing ? Rescue(job, pass, index) : Write(job, pass, index, *route));
    }
    return absl::OkStatus();
  };
  return job.ways.Fetch(*fetch.source, fetch.wants, pace, job.wait, write,
                        {.berth = berth.gpu != nullptr ? &berth : nullptr});
}

absl::Status Sink::Rescue(Job& job, Pass& pass, size_t index) {
  const Entry& entry = entries_[index];
  const Piece& piece = entry.piece;
  const std::optional<ConstView> copy =
      job.rescue == nullptr ? std::nullopt
                            : job.rescue->ViewOf(port_.layout->shards[entry.region.shard], piece.box);
  if (!copy || context_.kernels.Fingerprint(*copy, piece.box.offset, piece.salt) != entry.target) {
    if (job.done.missing().empty())
      job.done.set_missing(NameOf(entry) +
                           (entry.frozen ? ", in which the engine's frozen base is not the trainer's" : ""));
    return absl::OkStatus();
  }
  ++job.tally.rescued_pieces;
  return Write(job, pass, index, {WholeFrame({piece.id, 0, entry.target}, *copy)});
}

void Sink::CountWire(Job& job, const Entry& entry, int64_t bytes) const {
  if (!entry.tied || job.counted.insert(entry.piece.id).second)
    job.tally.wire_bytes += WireBytes(entry, bytes);
}

void Sink::CountWrite(Job& job, Entry& entry, bool delta) const {
  Tally& tally = job.tally;
  const int64_t bytes = entry.region.bytes();
  if (std::exchange(entry.damaged, false)) {
    tally.whole_bytes += bytes;
    if (tally.repaired++ == 0) tally.first_repaired = NameOf(entry);
  } else if (entry.delta_size || delta) {
    if (entry.delta_size != 0) tally.delta_bytes += bytes;
  } else {
    tally.whole_bytes += bytes;
    ++(job.rescue != nullptr ? tally.reset_pieces : tally.waking ? tally.woken_pieces : tally.whole_pieces);
  }
}

absl::Status Sink::Write(Job& job, Pass& pass, size_t index, std::vector<Frame> frames) {
  Entry& entry = entries_[index];
  if (!frames.empty()) {
    const FrameHeader& first = frames.front().header;
    CountWrite(job, entry, first.encoding != Encoding::kWhole || first.label.base != 0);
  }
  entry.damaged = false;
  const bool checked = job.round.verify() || entry.streamed;
  RETURN_IF_ERROR(
      AddWrites(pass, std::move(frames),
                checked ? verifier_.Read(index, entry.piece, entry.region) : Step{.region = entry.region},
                port_.pump->window().slot_bytes()));
  if (!checked) verifier_.Assume(index, entry.target);
  return absl::OkStatus();
}

}  // namespace weightsync
