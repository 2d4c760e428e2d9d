#include "agent/sync/coordinator/staging.h"

namespace weightsync {

bool Staging::Done(const Team& team, uint64_t version, Time now) {
  constexpr std::chrono::milliseconds kAskEvery(20);
  bool done = true;
  for (const auto& [rank, member] : team.members()) {
    Node& node = nodes_[member.link];
    // Nothing is fetched for a rank before its first update.
    if (!member.following || node.staged >= version) continue;
    done = false;
    if (now < node.ask_again) continue;
    node.ask_again = now + kAskEvery;
    pb::Directive ask;
    ask.set_ask_staged(version);
    post_(member.link, ask);
  }
  return done;
}

}  // namespace weightsync
