#include "agent/coordinator/status_requests.h"

#include "absl/strings/str_cat.h"

namespace weightsync::coordinator {

void StatusRequests::Open(ConnectionId asker, uint64_t sequence, std::map<ConnectionId, std::string> nodes,
                          pb::Roster roster, pb::Overview overview, Time now) {
  pb::Directive question;
  question.set_sequence(sequence);
  question.mutable_ask_state();
  for (const auto& [connection, address] : nodes) post_(connection, question);
  Poll& poll = open_.emplace_back(Poll{asker, std::move(nodes), std::move(roster), {}, now + kPatience});
  poll.answer.set_sequence(sequence);
  *poll.answer.mutable_overview() = std::move(overview);
}

void StatusRequests::Note(ConnectionId connection, const pb::Event& event, Time now) {
  for (Poll& poll : open_) {
    const auto awaited = poll.awaited.find(connection);
    if (poll.answer.sequence() != event.sequence() || awaited == poll.awaited.end()) continue;
    pb::Observation& node = *poll.answer.mutable_overview()->add_nodes();
    node.set_node(awaited->second);
    // Whoever asked knows the sync's name.
    pb::SyncState& state = (*node.mutable_syncs())[""] = event.state();
    if (connection == poll.asker) state.mutable_roster()->Swap(&poll.roster);
    poll.awaited.erase(awaited);
  }
  Advance(now);
}

void StatusRequests::Advance(Time now) {
  std::erase_if(open_, [&](Poll& poll) {
    if (!poll.awaited.empty() && now < poll.deadline) return false;
    for (const auto& [connection, address] : poll.awaited) {
      poll.answer.mutable_overview()->add_failures(
          absl::StrCat("the agent at ", address, " did not answer within ", ToString(kPatience), "."));
    }
    post_(poll.asker, std::move(poll.answer));
    return true;
  });
}

}  // namespace weightsync::coordinator
