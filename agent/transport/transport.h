#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "agent/gpu/gpu.h"
#include "common/interrupt.h"
#include "common/queue.h"
#include "peer.pb.h"

namespace weightsync::transport {

// Takes each batch of a stream, and the buffer that its pieces on a GPU lie in. An error ends the stream, and
// is what the stream returns.
using BatchHandler = std::function<absl::Status(pb::PieceBatch&&, const DeviceBuffer&)>;

// A stream with nothing to send says this often that it is alive.
inline constexpr std::chrono::milliseconds kHeartbeat(250);

// Such a batch only shows each end that the other is still there.
inline bool IsIdle(const pb::PieceBatch& batch) {
  return batch.deliveries().empty() && batch.manifests().empty() && batch.version() == 0;
}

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

// Why an agent with TLS passes NCCL over. Its code shows that this is a choice, and no fault.
inline absl::Status UntrustedFabric() {
  return absl::PermissionDeniedError(
      "NCCL does not encrypt, so with TLS it takes --trusted-fabric on both agents (the chart's "
      "agent.trustedFabric), or spec.transfer.transport: NCCL.");
}

// A node that answers queries for pieces, whether it is this one or another. Thread-safe.
class Peer {
 public:
  virtual ~Peer() = default;

  // With a `gpu`, which whole pieces are bound for or which sends them on, they may come in device buffers. A
  // Watch runs until it fails or is interrupted.
  virtual absl::Status Read(const pb::PieceQuery& query, Gpu* gpu, const Wait& wait,
                            const BatchHandler& handler) = 0;
};

// Another agent. Read sends frames from host to host, and the rest is for NCCL's use.
class Remote : public Peer {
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

  // Sends `events` to a coordinator and hands over its directives, until the connection fails or is
  // interrupted. Then closes `events` and says why.
  virtual absl::Status Attend(const std::string& address, Queue<pb::Event>& events,
                              const std::function<void(pb::Directive&&)>& handler, Interrupt& interrupt) = 0;
};

}  // namespace weightsync::transport

namespace weightsync {
using transport::BatchHandler;
}  // namespace weightsync
