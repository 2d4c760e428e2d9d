#pragma once

#include <map>
#include <string>
#include <vector>

#include "agent/coordinator/sync_state.h"

namespace weightsync::coordinator {

// Takes up the newest commit of an earlier coordinator that any node has seen. That needs the trainer's
// nodes to have kept the version, and its ranks to be back with their layouts, which the plans come from.
class Recovery {
 public:
  void Attach(ConnectionId connection, const pb::NodeHello& hello, const Spec& spec, Time now);
  void Detach(ConnectionId connection) { nodes_.erase(connection); }
  // Sets the sync's commit, or whether it is worth waiting for.
  void Advance(SyncState& sync, Time now);
  // No record that has come so far will be taken up.
  void Forget() { records_.clear(); }
  // The nodes that are attached are dropping all their versions.
  void NoteRelease();

 private:
  struct Node {
    std::string address;
    std::map<uint64_t, uint64_t> opened;  // See pb::NodeHello.
  };
  enum class Kept { kYes, kNo, kUnknown };

  Kept IsKept(const pb::CommitRecord& record) const;

  std::map<ConnectionId, Node> nodes_;
  std::vector<pb::CommitRecord> records_;  // Of the highest version, one for each incarnation.
  Time until_;
};

}  // namespace weightsync::coordinator
