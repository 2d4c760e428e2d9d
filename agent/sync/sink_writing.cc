// How a sink gets the frames for its pieces, and writes them.

#include "agent/sync/apply.h"
#include "agent/sync/sink.h"

namespace weightsync {
namespace {

// Also how late a rank that waits for its depot sees that its call has failed.
constexpr std::chrono::milliseconds kDepotSlice(50);

int64_t WireBytes(const Sink::Entry& entry, const std::vector<Frame>& frames) {
  return entry.delta_size && !entry.damaged ? *entry.delta_size : SizeOf(frames);
}

}  // namespace

std::optional<std::vector<Frame>> Sink::FindNearby(Job& job, Pass& pass, const Entry& entry,
                                                   std::optional<uint64_t> held, const Pace& pace) {
  const auto flush = [&] { pass.Flush().IgnoreError(); };
  auto frames = context_.inbox.Take(peers_[entry.source].address, job.round.version(), entry.piece.id, held,
                                    entry.target, {pace.due(), job.wait.interrupt}, flush);
  // A repair must not replay the delta that it may be repairing.
  if (frames && (held || frames->size() == 1) &&
      CheckRoute(*frames, entry.piece, entry.region.dtype.width, held, entry.target).ok()) {
    return frames;
  }
  const StoredPiece* stored = Stored(entry);
  // Nothing but the base can have damaged what no engine has touched yet.
  if (stored == nullptr || (entry.streamed && entry.damaged)) return std::nullopt;
  if (job.base_hold == nullptr) job.base_hold = context_.base.Hold(job.round.version(), job.wait);
  const std::optional<Frame> whole = stored->Read(entry.target);
  return whole ? std::optional(std::vector{*whole}) : std::nullopt;
}

absl::Status Sink::Apply(Job& job, const std::vector<size_t>& pieces, Sending sending) {
  const bool whole = sending != Sending::kAsHeld;
  Pass pass(port_.pump, job.wait);
  std::vector<size_t> unstaged;
  absl::flat_hash_set<uint64_t> counted;
  Pace staging(pieces.size(), job.wait.deadline);
  for (size_t index : pieces) {
    const Entry& entry = entries_[index];
    const auto frames =
        entry.deferred ? std::nullopt
                       : FindNearby(job, pass, entry, whole ? std::nullopt : verifier_.held(index), staging);
    if (!frames) {
      unstaged.push_back(index);
      continue;
    }
    staging.Count();
    if (counted.insert(entry.piece.id).second) job.tally.wire_bytes += WireBytes(entry, *frames);
    RETURN_IF_ERROR(Write(job, pass, index, *frames));
  }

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
  for (size_t index : std::exchange(job.unread, {}))
    RETURN_IF_ERROR(pass.Add(verifier_.Read(index, entries_[index].piece, entries_[index].region)));
  return pass.Finish();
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
      job.tally.wire_bytes += WireBytes(entries_[fetch.places[i].front()], *found.route);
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
    job.tally.wire_bytes += WireBytes(entries_[fetch.places[want].front()], *route);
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

absl::Status Sink::Write(Job& job, Pass& pass, size_t index, const std::vector<Frame>& frames) {
  Entry& entry = entries_[index];
  for (const Frame& frame : frames)
    RETURN_IF_ERROR(AddWrite(pass, frame, entry.region, port_.pump->window().slot_bytes()));
  const bool repair = std::exchange(entry.damaged, false) && !frames.empty();
  if (entry.delta_size && !repair) {
    if (*entry.delta_size > 0) job.tally.delta_bytes += entry.region.bytes();
  } else if (!frames.empty()) {
    const FrameHeader& first = frames.front().header;
    const bool delta = !repair && (first.encoding != Encoding::kWhole || first.label.base != 0);
    (delta ? job.tally.delta_bytes : job.tally.whole_bytes) += entry.region.bytes();
    if (!delta && !repair)
      ++(job.rescue != nullptr ? job.tally.reset_pieces
         : job.tally.waking    ? job.tally.woken_pieces
                               : job.tally.whole_pieces);
    if (repair && job.tally.repaired++ == 0) job.tally.first_repaired = NameOf(entry);
  }
  if (!job.round.verify() && !entry.streamed) {
    verifier_.Assume(index, entry.target);
    return absl::OkStatus();
  }
  // On a CPU the piece is read back while it is in cache. On a GPU the writes of neighbours become one copy.
  if (pass.gpu() == nullptr) return pass.Add(verifier_.Read(index, entry.piece, entry.region));
  verifier_.Forget(index);
  job.unread.push_back(index);
  return absl::OkStatus();
}

}  // namespace weightsync
