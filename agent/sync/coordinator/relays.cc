#include "agent/sync/coordinator/relays.h"

#include <algorithm>
#include <set>

#include "agent/sync/coordinator/replica.h"
#include "agent/sync/coordinator/retention.h"

namespace weightsync {
namespace {

// The second is for when the first fails, or is the pieces' source. After that comes the source.
constexpr int kRelaysOffered = 2;
constexpr int kStoresOffered = 3;

}  // namespace

bool Relays::Review(const Spec& spec) {
  if (!std::exchange(stale_, false)) return false;
  lanes_.clear();
  for (const auto& [key, replica] : replicas_) {
    const Spec::KeepBase keep = spec.KeepBaseOf(replica.group());
    for (const auto& [rank, member] : replica.team().members()) {
      const bool keeps_base =
          keep == Spec::KeepBase::kAlways || (keep == Spec::KeepBase::kAuto && member.has_offloaded);
      lanes_[member.layout->hash].push_back({&replica, &member, keeps_base});
    }
  }
  shared_ = shared_by_bases_ = false;
  std::map<uint64_t, std::set<LinkId>> nodes;
  for (const auto& [lane, places] : lanes_) {
    std::set<LinkId> bases;
    for (const Place& place : places) {
      nodes[lane].insert(place.member->link);
      if (place.keeps_base) bases.insert(place.member->link);
    }
    shared_ |= nodes[lane].size() > 1;
    shared_by_bases_ |= bases.size() > 1;
  }
  for (auto& [key, chain] : chains_) {
    const std::set<LinkId>& present = nodes[std::get<1>(key)];
    std::erase_if(chain, [&](const Stop& stop) { return !present.contains(stop.link); });
  }
  ChainFeeds();
  return true;
}

void Relays::ChainFeeds() {
  struct Follower {
    std::string address;
    std::set<uint64_t> lanes;
  };
  std::map<LinkId, Follower> followers;
  for (const auto& [lane, places] : lanes_) {
    for (const Place& place : places) {
      if (!place.member->following || (place.member->offloaded && !place.keeps_base)) continue;
      Follower& follower = followers[place.member->link];
      follower.address = place.member->node;
      follower.lanes.insert(lane);
    }
  }
  std::erase_if(following_, [&](LinkId link) { return !followers.contains(link); });
  for (const auto& [link, follower] : followers) {
    if (!feeders_.contains(link)) following_.push_back(link);
  }
  feeders_.clear();
  std::map<uint64_t, std::vector<std::string>> chains;  // By lane.
  for (LinkId link : following_) {
    const Follower& fed = followers[link];
    std::vector<pb::Retain::Feeders>& feeders = feeders_[link];
    for (uint64_t lane : fed.lanes) {
      std::vector<std::string>& chain = chains[lane];
      pb::Retain::Feeders nearest;
      nearest.set_lane(lane);
      for (auto node = chain.rbegin(); node != chain.rend() && nearest.nodes_size() < kRelaysOffered; ++node)
        nearest.add_nodes(*node);
      if (!chain.empty()) feeders.push_back(std::move(nearest));
      chain.push_back(fed.address);
    }
  }
}

void Relays::SetFeeders(LinkId link, pb::Retain& retain) const {
  retain.clear_feeders();
  if (const auto found = feeders_.find(link); found != feeders_.end())
    retain.mutable_feeders()->Assign(found->second.begin(), found->second.end());
}

void Relays::Route(const Replica& replica, const Member& member, uint64_t version, pb::Round& round) {
  const uint64_t lane = member.layout->hash;
  const std::vector<Place>& places = lanes_.at(lane);
  // Those with a base go first. The others have only fingerprints and deltas.
  for (const bool with_base : {true, false}) {
    for (const Place& place : places) {
      if (round.stores_size() == kStoresOffered) break;
      const Member& other = *place.member;
      if (place.keeps_base == with_base && other.following && other.link != member.link &&
          std::ranges::find(round.stores(), other.node) == round.stores().end())
        round.add_stores(other.node);
    }
  }
  // A replica that holds the version fetches only repairs, and those come from the source.
  if (replica.held() == version && !round.has_audit()) return;

  std::vector<Stop>& chain = chains_[{version, lane, replica.held()}];
  std::set<LinkId> chained;
  for (const Stop& stop : chain) chained.insert(stop.link);
  const auto own = std::ranges::find(chain, member.link, &Stop::link);
  for (auto stop = std::make_reverse_iterator(own); stop != chain.rend(); ++stop) {
    if (round.relays_size() == kRelaysOffered) break;
    round.add_relays(stop->address);
  }
  const auto will_want = [&](const Place& place) {
    return place.member != &member && place.replica->held() == replica.held() &&
           place.replica->team().complete() && !place.replica->overdue() &&
           !chained.contains(place.member->link);
  };
  round.set_share(own != chain.end() || std::ranges::any_of(places, will_want));
  if (round.share() && own == chain.end()) chain.push_back({member.link, member.node});
}

void Relays::Retain(const pb::Retain& retain) {
  std::erase_if(chains_, [&](const auto& chain) { return !IsInDemand(retain, std::get<0>(chain.first)); });
}

}  // namespace weightsync
