#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/clock.h"
#include "common/descriptor.h"
#include "common/protocol.h"
#include "window.pb.h"

namespace weightsync::window {

// The Unix socket to one rank, with length-prefixed messages. One thread receives; any may send.
class Channel {
 public:
  explicit Channel(Descriptor socket);

  // Fails with kCancelled if the rank closed the socket between messages. A message that has begun
  // must go on arriving, whatever the deadline.
  absl::StatusOr<pb::ToAgent> Receive(Time deadline = Time::max(), int64_t max_bytes = kMaxMessageBytes);

  // Sends `descriptor` along, if there is one. A failed send ends the connection.
  void Send(const pb::ToRank& message, int descriptor = -1);
  void SendFailure(const absl::Status& status, const pb::CheckReport* check = nullptr);

  // Whether the rank has closed the socket, even if some of what it sent is still to be read.
  bool HungUp() const;
  // Ends Receive as if the rank had closed the socket.
  void StopReceiving();
  // Ends both directions. What has been sent can still be read.
  void Shutdown();

 private:
  absl::Status Fill(size_t bytes, Time deadline);

  const Descriptor socket_;
  std::string received_;
  absl::Mutex send_mutex_;
};

// Refuses a serialized pb::ToAgent that has too much of anything, without parsing it. Two bytes on the wire
// can take over a hundred once parsed.
absl::Status CheckMessageLimits(std::string_view message);

absl::Status MalformedMessage();

}  // namespace weightsync::window
