#include "agent/distribute/relay.h"

#include "agent/transport/batches.h"
#include "common/status.h"

namespace weightsync::distribute {

absl::Status Relay::Read(const pb::PieceQuery& query, Gpu*, const Wait& wait, const BatchHandler& handler) {
  if (query.has_watch()) return node_.subscriptions.Serve(query, wait, handler);
  ASSIGN_OR_RETURN(const transport::QueriedPieces pieces, transport::QueriedPieces::Unpack(query));
  transport::BatchWriter out(handler, node_.peers.outgoing(), transport::RoomFor(pieces.pointers()));
  absl::Status sent;
  FetchStats stats;
  const bool fresh = query.has_describe() || query.get().fresh();
  Search search{
      {query.version(), query.incarnation()}, query.lane(), Search::Reader::kPeer, fresh, wait, stats};
  search.idle = [&] { return sent.ok() ? sent = out.Flush() : sent; };
  const bool as_relay = query.role() == pb::PieceQuery::RELAY;
  const bool fetches = as_relay && (query.has_describe() || node_.cache.LocalReaders(search) > 0);
  Upstream upstream{node_.peers};
  CachedSource fetched(node_, nullptr);  // Before the host copy, so that the cache need keep them no longer.
  CachedSource shared(node_, &upstream.all);
  // A holder is the last resort, and its copy may be a moment behind.
  HostCopy::Reader copy(node_.host_copy,
                        as_relay ? std::nullopt : std::optional(node_.peers.idle_timeout() / 2));
  Fetcher fetcher({&node_.subscriptions, &fetched, &copy, fetches ? &shared : nullptr,
                   fetches && query.has_get() ? &upstream.all : nullptr});

  // The asker goes on to the trainer's nodes for whatever is missing, and hears of their failures there.
  if (query.has_describe()) {
    std::vector<ManifestRequest> requests;
    for (const PieceList& list : pieces.lists()) requests.push_back({&list});
    fetcher.Describe(search, PointersTo(requests)).IgnoreError();
    for (const auto& [list, manifest] : requests) {
      if (manifest != nullptr && sent.ok()) sent = out.Add(*manifest);
    }
  } else {
    std::vector<PieceRequest> requests;
    for (const auto& [number, held, target] : pieces.wanted()) {
      const auto [list, index] = pieces.Locate(number);
      // Deferred pieces, and those of this node's own trainer ranks, are asked of the PieceServer.
      if (target && list->source() != node_.peers.self())
        requests.push_back({list, index, number, held, target});
    }
    const auto send = [&](PieceRequest& request, Delivery&& found) {
      RETURN_IF_ERROR(sent.ok() ? sent = out.MakeRoom(store::SizeOf(found.frames)) : sent);
      pb::Delivery& delivery = *out.batch().add_deliveries();
      delivery.set_piece(request.number);
      out.builder().Add(found.frames, delivery);
      return absl::OkStatus();
    };
    fetcher.Get(search, PointersTo(requests), send).IgnoreError();
    out.batch().set_searched(fetches);
  }
  node_.peers.Count(stats);
  RETURN_IF_ERROR(sent);
  RETURN_IF_ERROR(wait.interrupt.status());
  return out.Send();
}

}  // namespace weightsync::distribute
