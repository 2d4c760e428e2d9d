#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "agent/gpu/gpu.h"
#include "common/interrupt.h"
#include "common/queue.h"
#include "peer.pb.h"

namespace weightsync {

// Takes each parcel of a stream, and the cargo that its stowed pieces lie in. An error ends the stream, and
// is what the stream returns.
using ParcelHandler = std::function<absl::Status(pb::Parcel&&, const Cargo&)>;

// A stream with nothing to send says this often that it is alive.
inline constexpr std::chrono::milliseconds kHeartbeat(250);

// Such a parcel only shows each end that the other is still there.
inline bool IsIdle(const pb::Parcel& parcel) { return parcel.deliveries().empty() && parcel.version() == 0; }

// They lie inside its bytes whatever its `sizes` say. One that a wrong size has cut fails CheckFrame.
inline std::vector<std::string_view> SplitFrames(const pb::Delivery& delivery) {
  std::vector<std::string_view> frames;
  auto size = delivery.sizes().begin();
  for (std::string_view run : delivery.frames()) {
    do {
      frames.push_back(run.substr(0, size != delivery.sizes().end() ? *size++ : run.size()));
      run.remove_prefix(frames.back().size());
    } while (!run.empty());
  }
  return frames;
}
inline absl::Status ReceiverGone() { return absl::CancelledError("the receiver has gone."); }

// Why an agent with TLS passes NCCL over. It is a choice and no fault, so it is only reported.
inline constexpr char kUntrustedFabric[] =
    "NCCL does not encrypt, so with TLS it takes --trusted-fabric on both agents (the chart's "
    "agent.trustedFabric), or spec.transfer.transport: NCCL.";
inline bool IsUntrustedFabric(std::string_view cause) { return cause.ends_with(kUntrustedFabric); }

// Where a rollout node gets pieces: a trainer's node or a relay, whether it is this one or another.
// Thread-safe.
class Supplier {
 public:
  virtual ~Supplier() = default;

  virtual absl::StatusOr<pb::Description> Describe(const pb::DescribeRequest& request, const Wait& wait) = 0;
  // With a `berth`, the GPU that they are bound for or that sends them on, whole pieces may come in cargoes.
  virtual absl::Status Fetch(const pb::FetchRequest& request, Gpu* berth, const Wait& wait,
                             const ParcelHandler& handler) = 0;
  // Runs until it fails or is interrupted. Both streams may hand over idle parcels.
  virtual absl::Status Feed(const pb::FeedRequest& request, const Wait& wait,
                            const ParcelHandler& handler) = 0;
};

// Another agent. As a supplier it sends frames from host to host, and the rest is for NCCL's use.
class Remote : public Supplier {
 public:
  // Tells the sender that the next receive is being posted. False if the stream has ended.
  using Ready = std::function<bool()>;
  using AnnouncementHandler = std::function<absl::Status(pb::Announcement&&, const Ready&)>;

  // Lasts as long as the link.
  virtual absl::Status Pair(const pb::PairRequest& request, const Wait& wait,
                            const std::function<void(const pb::Pairing&)>& handler) = 0;
  virtual absl::Status Carry(const pb::Ask& ask, const Wait& wait, const AnnouncementHandler& handler) = 0;
};

// Reaches other agents. Thread-safe.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual std::shared_ptr<Remote> Dial(const std::string& address) = 0;

  // Sends `events` to a coordinator and hands over its directives, until the link fails or is
  // interrupted. Then closes `events` and says why.
  virtual absl::Status Attend(const std::string& address, Queue<pb::Event>& events,
                              const std::function<void(pb::Directive&&)>& handler, Interrupt& interrupt) = 0;
};

}  // namespace weightsync
