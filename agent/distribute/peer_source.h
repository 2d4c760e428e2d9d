#pragma once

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
  // A query of one node, and what to do with its answer.
  struct Question {
    pb::PieceQuery query;
    BatchHandler handler;
  };

  // Asks each node of the role what `question` makes of the open requests that it may be able to answer.
  // Trainer nodes are asked all at once.
  template <typename Request, typename MakeQuestion>
  absl::Status AskNodes(Search& search, std::span<Request* const> requests, pb::PieceQuery::BodyCase kind,
                        MakeQuestion question);
  // Fills in what all of a search's questions share.
  Question Complete(Question question, Search& search);
  Question GetFrom(const std::string& address, Search& search, std::vector<PieceRequest*> requests,
                   Handler handler);

  Peers& peers_;
  const pb::PieceQuery::Role role_;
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
