#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/sync/fetch.h"
#include "agent/sync/vigil.h"

namespace weightsync {

using RelayDialer = std::function<std::shared_ptr<Supplier>(const std::string& address)>;

// What went wrong on the way to a rank, and was made good.
struct Mishaps {
  int64_t damaged_frames = 0;
  std::string bypassed;  // Why a relay was passed over.
  std::string unshared;  // Why the node could not keep its pieces for others.
};

// The nodes that one round asks: its relays, then each piece's source, and then the other stores. A relay
// that fails is not asked again. Used from one thread at a time.
class Ways {
 public:
  // `node` is this one's address, and `lane` the hash of the rank's layout.
  Ways(const std::string& sync, const std::string& node, const RelayDialer& dial, const pb::Round& round,
       uint64_t lane, Mishaps& mishaps)
      : sync_(sync),
        node_(node),
        dial_(dial),
        round_(round),
        lane_(lane),
        mishaps_(mishaps),
        relays_(round.relays().begin(), round.relays().end()),
        stores_(round.stores().begin(), round.stores().end()) {}

  uint64_t version() const { return round_.version(); }
  uint64_t lane() const { return lane_; }
  Mishaps& mishaps() { return mishaps_; }

  absl::StatusOr<pb::Description> Describe(const Peer& source, const std::vector<const Piece*>& pieces,
                                           bool may_defer, const Wait& wait);
  // As Peer::Fetch, but in any order. A damaged route is asked for again, a few times. With no `pace`, no
  // relay is asked.
  absl::Status Fetch(const Peer& source, std::vector<Peer::Want>& wants, Pace* pace, const Wait& wait,
                     const Peer::RouteHandler& handler, const Peer::Extras& extras);

 private:
  struct Errand;

  // Asks for what is still open. Fails for the peer's faults; the handler's are in the errand.
  absl::Status Ask(const Peer& peer, bool is_source, Errand& errand, const Peer::Extras& extras);
  void AskRelays(const Peer& source, Errand& errand, const Peer::Extras& extras);
  absl::Status AskSource(const Peer& source, Errand& errand, const Peer::Extras& extras);

  const std::string& sync_;
  const std::string& node_;
  const RelayDialer& dial_;
  const pb::Round& round_;
  const uint64_t lane_;
  Mishaps& mishaps_;
  std::vector<std::string> relays_;
  std::vector<std::string> stores_;
};

}  // namespace weightsync
