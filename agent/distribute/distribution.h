#pragma once

#include "agent/distribute/host_copy.h"
#include "agent/distribute/peer_source.h"

namespace weightsync::distribute {

// What a sync's engine ranks share on one node.
struct Distribution {
  Distribution(const Account& account, Peers::Options options, publish::TrainerStore& trainer_store,
               HostCopy::Progress progress)
      : account(account), peers(std::move(options)), host_copy(*this, trainer_store, std::move(progress)) {}

  const Account account;
  Peers peers;
  ManifestCache manifests{account, peers};
  PieceCache cache{account, peers};
  Subscriptions subscriptions{account, peers, cache, manifests};
  HostCopy host_copy;
};

// Other nodes, by way of this one's caches, so that its readers fetch each thing once. Used from one thread.
class CachedSource final : public PieceSource {
 public:
  // `upstream` is asked for what the caches lack, unless it is null.
  CachedSource(Distribution& node, PieceSource* upstream) : node_(node), upstream_(upstream) {}

  absl::Status Describe(Search& search, std::span<ManifestRequest* const> requests) override {
    return upstream_ == nullptr ? absl::OkStatus() : node_.manifests.Describe(search, requests, *upstream_);
  }
  absl::Status Get(Search& search, Requests requests, Handler handler) override {
    return node_.cache.Get(search, requests, handler, upstream_);
  }

 private:
  Distribution& node_;
  PieceSource* upstream_;
};

}  // namespace weightsync::distribute

namespace weightsync {
using distribute::Distribution, distribute::HostCopy;
}  // namespace weightsync
