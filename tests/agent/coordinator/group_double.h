#pragma once

#include <gmock/gmock.h>

#include "agent/coordinator/rank_group.h"
#include "tests/agent/layouts.h"

namespace weightsync::coordinator {

// Keeps what is posted.
struct PostDouble {
  std::vector<ConnectionId> TakeConnections() {
    std::vector<ConnectionId> connections;
    for (const auto& [connection, directive] : std::exchange(sent, {})) connections.push_back(connection);
    return connections;
  }

  std::vector<std::pair<ConnectionId, pb::Directive>> sent;
  const Post post = [this](ConnectionId to, pb::Directive directive) {
    sent.emplace_back(to, std::move(directive));
  };
};

// Rank N is alone on connection N, and has the token 100 + N.
inline Member MemberAt(uint32_t rank, const std::vector<TestShard>& shards = {{"w", {4}}}) {
  return {.id = rank + 1,
          .connection = rank,
          .node = "node" + std::to_string(rank),
          .token = 100 + rank,
          .rank = rank,
          .layout = LayoutsOf({shards})[0]};
}

// Its ranks hold those shards.
inline RankGroup GroupOf(const std::vector<std::vector<TestShard>>& ranks, const Post& post) {
  RankGroup group("the group", pb::Call::UPDATE, post);
  for (uint32_t rank = 0; rank < ranks.size(); ++rank) group.Add(MemberAt(rank, ranks[rank]), ranks.size());
  return group;
}

}  // namespace weightsync::coordinator
