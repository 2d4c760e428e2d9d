#include "agent/sync/coordinator/polls.h"

#include "absl/strings/str_cat.h"

namespace weightsync {

void Polls::Open(LinkId asker, uint64_t sequence, std::map<LinkId, std::string> nodes, pb::Roster roster,
                 pb::Overview overview, Time now) {
  pb::Directive question;
  question.set_sequence(sequence);
  question.mutable_ask_state();
  for (const auto& [link, address] : nodes) post_(link, question);
  Poll& poll = open_.emplace_back(Poll{asker, std::move(nodes), std::move(roster), {}, now + kPatience});
  poll.answer.set_sequence(sequence);
  *poll.answer.mutable_overview() = std::move(overview);
}

void Polls::Note(LinkId link, const pb::Event& event, Time now) {
  for (Poll& poll : open_) {
    const auto awaited = poll.awaited.find(link);
    if (poll.answer.sequence() != event.sequence() || awaited == poll.awaited.end()) continue;
    pb::Observation& node = *poll.answer.mutable_overview()->add_nodes();
    node.set_node(awaited->second);
    // Whoever asked knows the sync's name.
    pb::SyncState& state = (*node.mutable_syncs())[""] = event.state();
    if (link == poll.asker) state.mutable_roster()->Swap(&poll.roster);
    poll.awaited.erase(awaited);
  }
  Advance(now);
}

void Polls::Advance(Time now) {
  std::erase_if(open_, [&](Poll& poll) {
    if (!poll.awaited.empty() && now < poll.deadline) return false;
    for (const auto& [link, address] : poll.awaited) {
      poll.answer.mutable_overview()->add_failures(
          absl::StrCat("the agent at ", address, " did not answer within ", ToString(kPatience), "."));
    }
    post_(poll.asker, std::move(poll.answer));
    return true;
  });
}

}  // namespace weightsync
