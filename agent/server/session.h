#pragma once

#include <memory>

#include "agent/window/channel.h"
#include "common/metrics.h"

namespace weightsync::server {

class Syncs;
class TokenReviewer;

inline constexpr Metric kRefusedRanks{"weightsync_refused_ranks_total", kCounter,
                                      "Ranks that were turned away for their token or their role."};

// What sessions share. It outlives them.
struct Reception {
  Syncs& syncs;
  // Null if whoever can open the socket may take any role.
  TokenReviewer* reviewer;
  Counters& counters;
};

// Serves one client's connection, from its hello until it ends. Whatever the client sends or fails to
// send ends at most this connection.
void RunSession(const std::shared_ptr<window::Channel>& channel, const Reception& reception);

}  // namespace weightsync::server
