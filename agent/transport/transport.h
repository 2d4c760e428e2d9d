#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/interrupt.h"
#include "common/queue.h"
#include "peer.pb.h"

namespace weightsync {

// Takes each parcel of a stream. An error ends the stream, and is what the stream returns.
using ParcelHandler = std::function<absl::Status(pb::Parcel&&)>;

// Where a rollout node gets pieces: a trainer's node, whether it is this one or another. Thread-safe.
class Supplier {
 public:
  virtual ~Supplier() = default;

  virtual absl::StatusOr<pb::Description> Describe(const pb::DescribeRequest& request, const Wait& wait) = 0;
  virtual absl::Status Fetch(const pb::FetchRequest& request, const Wait& wait,
                             const ParcelHandler& handler) = 0;
  // Runs until it fails or is interrupted. While idle it may hand over empty parcels, which only ask
  // whether the receiver is still there.
  virtual absl::Status Feed(const pb::FeedRequest& request, const Wait& wait,
                            const ParcelHandler& handler) = 0;
};

// Reaches other agents. Thread-safe.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual std::shared_ptr<Supplier> Dial(const std::string& address) = 0;

  // Sends `events` to a coordinator and hands over its directives, until the link fails or is
  // interrupted. Then closes `events` and says why.
  virtual absl::Status Attend(const std::string& address, Queue<pb::Event>& events,
                              const std::function<void(pb::Directive&&)>& handler, Interrupt& interrupt) = 0;
};

}  // namespace weightsync
