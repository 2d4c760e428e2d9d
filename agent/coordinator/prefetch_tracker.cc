#include "agent/coordinator/prefetch_tracker.h"

namespace weightsync::coordinator {

bool PrefetchTracker::Done(const RankGroup& ranks, uint64_t version, Time now) {
  constexpr std::chrono::milliseconds kAskEvery(20);
  bool done = true;
  for (const auto& [rank, member] : ranks.members()) {
    Node& node = nodes_[member.connection];
    // Nothing is fetched for a rank before its first update.
    if (!member.following || node.prefetched >= version) continue;
    done = false;
    if (now < node.ask_again) continue;
    node.ask_again = now + kAskEvery;
    pb::Directive ask;
    ask.set_ask_prefetched(version);
    post_(member.connection, ask);
  }
  return done;
}

}  // namespace weightsync::coordinator
