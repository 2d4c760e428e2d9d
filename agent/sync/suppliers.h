// A node as it supplies others, and others as they supply it.
#pragma once

#include <memory>

#include "agent/sync/history.h"
#include "agent/sync/stats.h"

namespace weightsync {

class NodeSupplier final : public Supplier {
 public:
  NodeSupplier(Supplier& origin, Supplier& relay) : origin_(origin), relay_(relay) {}

  absl::StatusOr<pb::Description> Describe(const pb::DescribeRequest& request, const Wait& wait) override {
    return (request.relayed() ? relay_ : origin_).Describe(request, wait);
  }
  absl::Status Fetch(const pb::FetchRequest& request, Gpu* berth, const Wait& wait,
                     const ParcelHandler& handler) override {
    return (request.relayed() ? relay_ : origin_).Fetch(request, berth, wait, handler);
  }
  absl::Status Feed(const pb::FeedRequest& request, const Wait& wait, const ParcelHandler& handler) override {
    return (request.relayed() ? relay_ : origin_).Feed(request, wait, handler);
  }

 private:
  Supplier& origin_;
  Supplier& relay_;
};

// Says whose version it asks about. What another node answers is remembered and counted.
class DialedSupplier final : public Supplier {
 public:
  // `stats` is null if `node` is this one.
  DialedSupplier(std::shared_ptr<Supplier> node, History& history, Stats* stats)
      : node_(std::move(node)), history_(history), stats_(stats) {}

  absl::StatusOr<pb::Description> Describe(const pb::DescribeRequest& given, const Wait& wait) override {
    pb::DescribeRequest request = given;
    request.set_incarnation(history_.IncarnationOf(request.version()));
    absl::StatusOr<pb::Description> description = node_->Describe(request, wait);
    if (description.ok() && stats_ != nullptr) history_.NoteDescription(request, *description);
    return description;
  }
  absl::Status Fetch(const pb::FetchRequest& request, Gpu* berth, const Wait& wait,
                     const ParcelHandler& handler) override {
    return node_->Fetch(request, berth, wait, Metered(handler));
  }
  absl::Status Feed(const pb::FeedRequest& request, const Wait& wait, const ParcelHandler& handler) override {
    return node_->Feed(request, wait, Metered(handler));
  }

 private:
  ParcelHandler Metered(const ParcelHandler& handler) const {
    return [this, &handler](pb::Parcel&& parcel, const Cargo& cargo) {
      if (stats_ != nullptr) stats_->Meter("received", parcel);
      return handler(std::move(parcel), cargo);
    };
  }

  const std::shared_ptr<Supplier> node_;
  History& history_;
  Stats* const stats_;
};

}  // namespace weightsync
