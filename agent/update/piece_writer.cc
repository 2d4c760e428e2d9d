#include "agent/update/piece_writer.h"

#include "agent/update/write_steps.h"

namespace weightsync::update {
namespace {

// One of so many shares of the pieces. Each takes some of every trainer node's, so that a search asks them
// all.
std::vector<uint32_t> ShareOfEachPart(const PieceTable& table, std::span<const uint32_t> pieces, size_t share,
                                      size_t shares) {
  std::vector<uint32_t> taken;
  for (const auto& [list, first] : table.parts()) {
    const std::span own(std::ranges::lower_bound(pieces, first),
                        std::ranges::lower_bound(pieces, first + list->size()));
    taken.insert(taken.end(), own.begin() + own.size() * share / shares,
                 own.begin() + own.size() * (share + 1) / shares);
  }
  return taken;
}

}  // namespace

absl::Status PieceWriter::Write(std::span<const uint32_t> pieces, Sending sending) {
  Pass pass(context_.engine.memory.pump, search_.wait);
  const size_t searches = (pieces.size() + distribute::kMostRequests - 1) / distribute::kMostRequests;
  for (size_t search = 0; search < searches && !missing_; ++search)
    RETURN_IF_ERROR(WriteSome(pass, ShareOfEachPart(context_.table, pieces, search, searches), sending));
  RETURN_IF_ERROR(pass.Finish());
  std::vector<uint32_t> failed;
  for (const auto& [number, delta, counts_on_wire] : std::exchange(lent_, {})) {
    if (context_.engine.verifier.held(number) != context_.targets.fingerprints[number]) {
      failed.push_back(number);
      continue;
    }
    const int64_t bytes = context_.table.piece(number).bytes();
    Count(number, bytes, counts_on_wire ? delta::WholeFrameBytes(bytes) : 0, delta);
  }
  std::ranges::sort(failed);
  return failed.empty() ? absl::OkStatus() : Write(failed, Sending::kFramed);
}

absl::Status PieceWriter::WriteSome(Pass& pass, std::span<const uint32_t> pieces, Sending sending) {
  if (pieces.empty()) return absl::OkStatus();
  const PieceTable& table = context_.table;
  std::vector<PieceRequest> requests;
  requests.reserve(pieces.size());
  // A tied tensor is one piece in two places, and is fetched once.
  absl::flat_hash_map<std::pair<uint64_t, std::optional<uint64_t>>, uint32_t> first_places;
  std::multimap<uint32_t, uint32_t> other_places;
  for (const uint32_t number : pieces) {
    PieceRequest request = table.RequestFor(number);
    request.target = context_.targets.fingerprints[number];
    if (sending == Sending::kAsHeld) request.held = context_.engine.verifier.held(number);
    if (request.target && request.held == request.target) {
      RETURN_IF_ERROR(Take(pass, number, {}, false));
      continue;
    }
    const uint32_t first = table.tied(number)
                               ? first_places.try_emplace({request.id(), request.held}, number).first->second
                               : number;
    first == number ? requests.push_back(std::move(request)) : void(other_places.emplace(first, number));
  }

  Distribution& node = context_.node;
  const RankMemory& memory = context_.engine.memory;
  const bool repair = sending == Sending::kRepair;
  // A replica that holds the version fetches only repairs, which no relay may give.
  const bool relays = !repair && (round_.held != search_.version.number || round_.directive.has_audit());
  StoreSource store(context_.server, node.peers.self());
  LiveSource live(context_.server, node.peers.self(), node.account.For(Need::kCache).Near(memory.numa_node),
                  pass, memory.pump->window().slot_bytes());
  distribute::CachedSource shared(node, &upstream_.all);
  AuditSnapshotSource snapshot(round_.rescue, context_.store.kernels(), table, stats_.rescued_pieces);
  // A loader's piece that failed verification came from the host copy, so its repair must not.
  const bool from_copy = !(repair && table.via_loader(pieces.front()));
  distribute::Fetcher fetcher({sending == Sending::kAsHeld ? &context_.decoded : nullptr, &store,
                               &node.subscriptions, from_copy ? &host_copy_ : nullptr, &live,
                               relays ? &shared : nullptr, relays ? &upstream_.relays : nullptr,
                               &upstream_.trainers, &upstream_.holders, &snapshot});
  Search search = search_;
  search.reader = sending <= Sending::kWhole ? Search::Reader::kTakesLoans : Search::Reader::kTakesFrames;
  search.gpu = pass.gpu();
  search.paused = true;
  search.idle = [&pass] { return pass.Flush(); };
  const auto take = [&](PieceRequest& request, distribute::Delivery&& delivery) {
    for (auto [other, end] = other_places.equal_range(request.number); other != end; ++other) {
      context_.targets.fingerprints[other->second] = request.target;
      RETURN_IF_ERROR(Take(pass, other->second, distribute::Delivery(delivery), false));
    }
    context_.targets.fingerprints[request.number] = request.target;
    return Take(pass, request.number, std::move(delivery), true);
  };
  RETURN_IF_ERROR(fetcher.Get(search, distribute::PointersTo(requests), take));

  const auto open = std::ranges::find(requests, false, &PieceRequest::done);
  if (open == requests.end()) return absl::OkStatus();
  const std::string name = table.NameOf(open->number);
  if (!open->damage.ok()) return CheckError(name, " ", open->damage.message());
  missing_ = MissingPiece(
      name + (table.frozen(open->number) ? ", in which the engine's frozen base is not the trainer's" : ""),
      stats_);
  return absl::OkStatus();
}

absl::Status PieceWriter::Take(Pass& pass, uint32_t number, distribute::Delivery&& delivery,
                               bool counts_on_wire) {
  audit::Verifier& verifier = context_.engine.verifier;
  const Piece piece = context_.table.piece(number);
  window::Region region = context_.table.RegionOf(number, piece);
  if (const std::optional<store::Loan>& loan = delivery.loan) {
    Step check = verifier.Read(number, piece, std::move(region));
    Step write = Step::With(list::Op::kWrite, std::move(check.region), loan->view, loan->arena);
    write.TakeCheck(check);
    lent_.push_back({number, loan->delta, counts_on_wire});
    return pass.Add(std::move(write));
  }
  if (!delivery.frames.empty()) {
    const delta::FrameHeader& first = delivery.frames.front().header;
    Count(number, piece.bytes(), counts_on_wire ? store::SizeOf(delivery.frames) : 0,
          first.encoding != delta::Encoding::kWhole || first.label.from != 0);
  }
  context_.targets.damaged[number] = false;
  const bool checked = round_.directive.verify() || context_.table.via_loader(number);
  Step check = checked ? verifier.Read(number, piece, std::move(region)) : Step{.region = std::move(region)};
  const int64_t slot_bytes = context_.engine.memory.pump->window().slot_bytes();
  RETURN_IF_ERROR(AddWrites(pass, std::move(delivery.frames), std::move(check), slot_bytes));
  if (!checked) verifier.Assume(number, context_.targets.fingerprints[number].value_or(0));
  return absl::OkStatus();
}

void PieceWriter::Count(uint32_t number, int64_t bytes, int64_t wire_bytes, bool delta) {
  const auto via_copy = delta_bytes_.find(number);
  if (context_.targets.damaged[number]) {
    context_.targets.damaged[number] = false;
    stats_.whole_bytes += bytes;
    if (stats_.repaired++ == 0) stats_.first_repaired = context_.table.NameOf(number);
  } else if (via_copy != delta_bytes_.end()) {
    wire_bytes = wire_bytes > 0 ? via_copy->second : 0;
    if (via_copy->second > 0) stats_.delta_bytes += bytes;
  } else if (delta) {
    stats_.delta_bytes += bytes;
  } else {
    using Cause = UpdateStats::Cause;
    stats_.whole_bytes += bytes;
    const Cause otherwise = stats_.waking ? Cause::kOffload : Cause::kNone;
    ++stats_.whole_pieces[round_.rescue != nullptr ? Cause::kReset : otherwise];
  }
  stats_.wire_bytes += wire_bytes;
}

absl::Status PieceWriter::WriteForLoader(std::span<const uint32_t> pieces, bool resent) {
  host_copy_.Pin(search_);
  delta_bytes_.clear();
  for (const uint32_t number : pieces) {
    const PieceRequest request = context_.table.RequestFor(number);
    const std::optional<uint64_t> held = context_.engine.verifier.held(number);
    const uint64_t target = context_.targets.fingerprints[number].value_or(0);
    context_.engine.verifier.Forget(number);
    context_.targets.damaged[number] = false;
    const bool local = request.list->source() == context_.node.peers.self();
    if (resent || !held || !(local || context_.node.host_copy.Find(request.id(), target))) continue;
    const store::FrameLog& log = local ? context_.server.deltas() : context_.node.cache.prefetched();
    const auto route = log.Route(request.id(), held, target);
    if (route && (route->empty() || route->front().header.label.from != 0))
      delta_bytes_[number] = store::SizeOf(*route);
  }
  return Write(pieces, Sending::kWhole);
}

}  // namespace weightsync::update
