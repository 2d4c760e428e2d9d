#pragma once

#include <map>
#include <optional>
#include <string>

#include "agent/sync/coordinator/departures.h"
#include "agent/sync/coordinator/exclusions.h"
#include "agent/sync/coordinator/inquiries.h"
#include "agent/sync/coordinator/recovery.h"
#include "agent/sync/coordinator/succession.h"
#include "agent/sync/coordinator/trainer.h"

namespace weightsync {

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

  // A node has one link. This detaches and returns its other, which the caller must close: connections may
  // arrive out of order, and if that was the live one, the node must connect again.
  std::optional<LinkId> Attach(LinkId link, const pb::NodeHello& hello, Time now);
  // The link's members leave.
  void Detach(LinkId link, Time now);
  void Handle(LinkId link, const pb::Event& event, Time now);
  // Enforces deadlines; call it often.
  void Advance(Time now);

  // `unix_epoch` is when 1970 began, on the clock that the other times are of.
  pb::Roster Observe(Time now, Time unix_epoch);
  // Whether a trainer of one rank, with this layout, could publish to every replica. It changes nothing.
  absl::Status Try(const pb::Layout& trial) const;
  uint64_t committed() const { return board_.committed(); }
  const Replicas& replicas() const { return replicas_; }

 private:
  struct Seat {
    Replica* replica;  // Null for the trainer.
    uint32_t rank;
  };
  struct Node {
    std::string address;
    std::string retain_sent;
    uint64_t commit_sent = 0;
  };

  Team& TeamOf(const Seat& seat) { return seat.replica != nullptr ? seat.replica->team() : trainer_.team(); }
  // Whether it would supersede a rank that joined after its own client was last known to be there.
  bool MayBeStale(const pb::Event& event) const;
  absl::Status Admit(LinkId link, uint64_t id, const pb::Join& join);
  void Evict(const Team& team, const Member& member, const std::string& how);
  void EvictRetired();
  static Departures::Key KeyOf(const Seat& seat) {
    return seat.replica != nullptr ? Departures::Key(seat.replica->group(), seat.replica->name())
                                   : Departures::Key();
  }
  void Remove(uint64_t id, const std::string& how, bool with_agent = false);
  void Abort(const Seat& seat, const absl::Status& cause);
  void OnCall(const Seat& seat, Member& member, const pb::Event& event, Time now);
  void SendCommit();
  void SendRetain();
  void ReleaseIfDeserted(Time now);

  const Post post_;
  Board board_;
  Checks checks_;
  Replicas replicas_;
  Relays relays_{replicas_, [this] { SendRetain(); }};
  Recovery recovery_;
  Succession succession_;
  Trainer trainer_;
  Inquiries inquiries_;
  Departures departures_;
  Exclusions trainer_exclusions_;
  Exclusions replica_exclusions_;
  std::map<LinkId, Node> nodes_;
  std::map<uint64_t, Seat> seats_;  // By member.
  uint64_t admissions_ = 0;
  // What the nodes were last told, their feeders aside. It is cleared when those or the nodes may have
  // changed.
  std::string retain_sent_;
  bool attended_ = false;  // It has had members since the last Advance.
  std::optional<Time> last_attended_;
  // A base outlasts its engine, and needs each version's deltas although no replica does.
  bool base_orphaned_ = false;
  std::optional<Time> orphans_until_;
};

}  // namespace weightsync
