#pragma once

#include <algorithm>
#include <memory>
#include <string>

#include "agent/transport/transport.h"

namespace weightsync {

// How long a relay may be silent, or keep a receiver waiting for a round that has not begun there.
inline Duration RelayPatience(Duration timeout) {
  return std::clamp<Duration>(timeout / 10, 3 * kHeartbeat, std::chrono::seconds(3));
}

// How long a relay vouches for a stream while it hears nothing itself. That lets it pass two silent relays
// over, so the nodes after it in the chain need not.
inline Duration RelayGrace(Duration patience) { return 3 * patience; }

// Asks `node` as a relay, and gives up on a call when it has been silent for `patience`.
std::shared_ptr<Supplier> AsRelay(std::shared_ptr<Supplier> node, std::string address, Duration patience);

// A relay that is alive may still be too slow. From half-way to the deadline, pieces must come at a rate that
// would meet it.
class Pace {
 public:
  Pace(size_t pieces, Time deadline) : pieces_(pieces), span_(deadline - start_) {}

  void Count() { ++done_; }
  // When the next piece is late.
  Time due() const {
    const double share = static_cast<double>(done_) / static_cast<double>(std::max<size_t>(pieces_, 1));
    return start_ + std::chrono::duration_cast<Duration>(span_ * std::clamp(share, 0.5, 1.0));
  }

 private:
  Time start_ = Clock::now();
  size_t pieces_;
  Duration span_;
  size_t done_ = 0;
};

}  // namespace weightsync
