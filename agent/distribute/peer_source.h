#pragma once

#include <map>

#include "agent/distribute/fetcher.h"
#include "agent/distribute/peers.h"

namespace weightsync::distribute {

// Other nodes in one role: the lane's nearest relay that works, each piece's trainer node, or the lane's
// holders. Only a trainer node's failure is an error. Used from one thread at a time.
class PeerSource final : public PieceSource {
 public:
  PeerSource(Peers& peers, pb::PieceQuery::Role role) : peers_(peers), role_(role) {}

  absl::Status Describe(Search& search, std::span<ManifestRequest* const> requests) override;
  absl::Status Get(Search& search, Requests requests, Handler handler) override;
  bool remote() const override { return true; }

 private:
  // Calls `ask` for each node of the role, with the open requests that it may be able to answer.
  template <typename Request, typename Ask>
  absl::Status AskNodes(Search& search, std::span<Request* const> requests, pb::PieceQuery::BodyCase kind,
                        Ask ask);
  absl::Status Read(const std::string& address, pb::PieceQuery query, Search& search,
                    const BatchHandler& handler);
  absl::Status GetFrom(const std::string& address, Search& search, Requests requests, Handler handler);

  Peers& peers_;
  const pb::PieceQuery::Role role_;
  // A connection lasts while anything holds it.
  std::map<std::string, std::shared_ptr<transport::Peer>> dialed_;
  absl::Status reader_failure_;
};

// The search among other nodes.
struct Upstream {
  Peers& peers;
  PeerSource relays{peers, pb::PieceQuery::RELAY};
  PeerSource trainers{peers, pb::PieceQuery::TRAINER};
  PeerSource holders{peers, pb::PieceQuery::HOLDER};
  Fetcher all{{&relays, &trainers, &holders}};
};

}  // namespace weightsync::distribute
