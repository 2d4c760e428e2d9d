#pragma once

#include <map>
#include <optional>
#include <string>

#include "agent/coordinator/check_requests.h"
#include "agent/coordinator/departures.h"
#include "agent/coordinator/fencing.h"
#include "agent/coordinator/recovery.h"
#include "agent/coordinator/trainer.h"

namespace weightsync::coordinator {

inline constexpr int64_t kCoordinatorBytesPerShard = 400;

// Keeps one sync's membership, and drives the trainer's and the replicas' state machines. It does no
// I/O and reads no clock: events and the time come in, and directives go out through `post`.
// Not thread-safe.
class Coordinator {
 public:
  // `incarnation` is a number that no earlier coordinator of the sync had.
  Coordinator(Spec spec, uint64_t incarnation, Post post);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;

  void SetSpec(Spec spec);

  // A node has one connection. This detaches and returns its other, which the caller must close: connections
  // may arrive out of order, and if that was the live one, the node must connect again.
  std::optional<ConnectionId> Attach(ConnectionId connection, const pb::NodeHello& hello, Time now);
  // The connection's members leave.
  void Detach(ConnectionId connection, Time now);
  void Handle(ConnectionId connection, const pb::Event& event, Time now);
  // Enforces deadlines; call it often.
  void Advance(Time now);

  // About what the members' layouts, and the plans made from them, take.
  int64_t PlanBytes() const;
  const SyncState& sync() const { return sync_; }
  const Trainer& trainer() const { return trainer_; }
  const Replicas& replicas() const { return replicas_; }
  const Checks& checks() const { return checks_; }
  const Departures& departures() const { return departures_; }

 private:
  struct MemberRef {
    Replica* replica;  // Null for the trainer.
    uint32_t rank;
  };
  struct Node {
    std::string address;
    std::string retain_sent;
    uint64_t commit_sent = 0;
  };

  RankGroup& RanksOf(const MemberRef& ref) {
    return ref.replica != nullptr ? ref.replica->ranks() : trainer_.ranks();
  }
  // Whether it would supersede a rank that joined after its own client was last known to be there.
  bool MayBeStale(const pb::Event& event) const;
  absl::StatusOr<std::shared_ptr<const Layout>> Share(const pb::Layout& message);
  absl::Status Admit(ConnectionId connection, uint64_t id, const pb::Join& join);
  void Evict(const RankGroup& ranks, const Member& member, const std::string& how);
  void EvictRetired();
  static Departures::Key KeyOf(const MemberRef& ref) {
    return ref.replica != nullptr ? Departures::Key(ref.replica->group(), ref.replica->name())
                                  : Departures::Key();
  }
  void Remove(uint64_t id, const std::string& how, bool with_agent = false);
  void Abort(const MemberRef& ref, const absl::Status& cause) {
    ref.replica != nullptr ? ref.replica->Abort(cause) : trainer_.Abort(cause);
  }
  void OnCall(const MemberRef& ref, Member& member, const pb::Event& event, Time now);
  void OnCommit();
  void SendCommit();
  void SendRetain();
  void ReleaseIfDeserted(Time now);

  const Post post_;
  SyncState sync_;
  Checks checks_;
  Replicas replicas_;
  Topology topology_;
  bool topology_stale_ = false;
  // By hash. Replicas of one layout share it.
  std::map<uint64_t, std::weak_ptr<const Layout>> layouts_;
  Recovery recovery_;
  Fencing fencing_;
  Trainer trainer_{sync_, replicas_, topology_, post_, [this] { OnCommit(); }};
  CheckRequests check_requests_{replicas_, post_};
  Departures departures_;
  std::map<ConnectionId, Node> nodes_;
  std::map<uint64_t, MemberRef> members_;  // By member.
  uint64_t admissions_ = 0;
  // What the nodes were last told, their places in the topology aside.
  std::string retain_sent_;
  bool attended_ = false;  // It has had members since the last Advance.
  std::optional<Time> last_attended_;
  // A host copy outlasts its engine, and needs each version's deltas although no replica does.
  bool copy_orphaned_ = false;
  std::optional<Time> orphans_until_;
};

}  // namespace weightsync::coordinator
