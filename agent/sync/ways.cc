#include "agent/sync/ways.h"

#include <map>

#include "common/status.h"

namespace weightsync {
namespace {

constexpr int kMostTries = 4;

}  // namespace

// One call of Fetch.
struct Ways::Errand {
  // Whether there is any point in asking another node.
  bool going() const {
    return !open.empty() && handled.ok() && wait.interrupt.status().ok() && Clock::now() < wait.deadline;
  }

  std::vector<Peer::Want>& wants;
  Pace* pace;
  const Wait& wait;
  const Peer::RouteHandler& handler;
  // The wants that have no answer yet, each with the damage that its last route had.
  std::map<size_t, absl::Status> open;
  absl::Status handled;
};

absl::StatusOr<pb::Description> Ways::Describe(const Peer& source, const std::vector<const Piece*>& pieces,
                                               bool may_defer, const Wait& wait) {
  absl::StatusOr<pb::Description> first = source.Describe(sync_, version(), pieces, may_defer, wait);
  if (first.ok() && (first->deferred() || !first->fingerprints().empty())) return first;
  std::vector<std::string> others = {node_};
  others.insert(others.end(), stores_.begin(), stores_.end());
  for (const std::string& address : others) {
    absl::StatusOr<pb::Description> second =
        Peer{address, dial_(address)}.Describe(sync_, version(), pieces, /*may_defer=*/false, wait);
    if (!second.ok()) std::erase(stores_, address);
    if (second.ok() && !second->fingerprints().empty()) return second;
  }
  return first;
}

absl::Status Ways::Ask(const Peer& peer, bool is_source, Errand& errand, const Peer::Extras& extras) {
  std::vector<size_t> numbers;
  std::vector<Peer::Want> asked;
  for (const auto& [number, damage] : errand.open) {
    // Only the source is believed about a fingerprint that nobody has told yet.
    if (!is_source && !errand.wants[number].target) continue;
    numbers.push_back(number);
    asked.push_back(errand.wants[number]);
  }
  const auto take = [&](size_t i, const absl::StatusOr<std::vector<Frame>>& route) {
    const Peer::Want& want = asked[i];
    if (!route.ok()) {
      ++mishaps_.damaged_frames;
      errand.open[numbers[i]] = route.status();
      return absl::OkStatus();
    }
    errand.wants[numbers[i]] = want;
    if (route->empty() && (!want.target || want.target != want.held)) return absl::OkStatus();
    errand.open.erase(numbers[i]);
    if (errand.pace != nullptr) errand.pace->Count();
    return errand.handled = errand.handler(numbers[i], route);
  };
  return peer.Fetch(sync_, version(), asked, errand.wait, take, extras);
}

void Ways::AskRelays(const Peer& source, Errand& errand, const Peer::Extras& extras) {
  Peer::Extras paced = extras;
  paced.lane = lane_;
  paced.on_parcel = [&] {
    if (Clock::now() > errand.pace->due()) return Timeout("it would not have finished within the timeout.");
    return extras.on_parcel ? extras.on_parcel() : absl::OkStatus();
  };
  std::erase_if(relays_, [&](const std::string& address) {
    if (address == source.address || !errand.going()) return false;
    const absl::Status asked = Ask({address, dial_(address)}, /*is_source=*/false, errand, paced);
    if (asked.ok() || !errand.going()) return false;
    if (mishaps_.bypassed.empty())
      mishaps_.bypassed = absl::StrCat("The relay at ", address, " was passed over: ", asked.message());
    return true;
  });
}

absl::Status Ways::AskSource(const Peer& source, Errand& errand, const Peer::Extras& extras) {
  for (int tries = 1;; ++tries) {
    const size_t open = errand.open.size();
    const int64_t damaged = mishaps_.damaged_frames;
    for (auto& [number, damage] : errand.open) damage = absl::OkStatus();
    absl::Status asked = Ask(source, /*is_source=*/true, errand, extras);
    const bool broke_off = !asked.ok() && errand.open.size() < open;
    if (tries == kMostTries || !errand.going() || (!broke_off && mishaps_.damaged_frames == damaged))
      return asked;
  }
}

absl::Status Ways::Fetch(const Peer& source, std::vector<Peer::Want>& wants, Pace* pace, const Wait& wait,
                         const Peer::RouteHandler& handler, const Peer::Extras& extras) {
  Errand errand{wants, pace, wait, handler};
  for (size_t i = 0; i < wants.size(); ++i) errand.open.emplace_hint(errand.open.end(), i, absl::OkStatus());
  if (pace != nullptr && !source.local) AskRelays(source, errand, extras);
  RETURN_IF_ERROR(errand.handled);
  const absl::Status from_source = AskSource(source, errand, extras);
  std::erase_if(stores_, [&](const std::string& address) {
    return errand.going() && !Ask({address, dial_(address)}, /*is_source=*/false, errand, extras).ok();
  });
  RETURN_IF_ERROR(errand.handled);
  if (!errand.open.empty()) RETURN_IF_ERROR(from_source);
  for (const auto& [number, damage] : errand.open) {
    RETURN_IF_ERROR(damage.ok() ? handler(number, std::vector<Frame>()) : handler(number, damage));
  }
  return absl::OkStatus();
}

}  // namespace weightsync
