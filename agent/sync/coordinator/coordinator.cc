#include "agent/sync/coordinator/coordinator.h"

#include "agent/sync/coordinator/admission.h"
#include "common/protocol.h"
#include "common/status.h"

namespace weightsync {
namespace {

constexpr char kSupersededAway[] = "was superseded while it was disconnected";

}  // namespace

Coordinator::Coordinator(Spec spec, uint64_t incarnation, Post post)
    : post_(std::move(post)),
      board_{std::move(spec), incarnation},
      trainer_(board_, replicas_, relays_, post_,
               [this] {
                 succession_.NoteCommit(trainer_.team());
                 SendCommit();
               }),
      inquiries_(replicas_, post_) {}

void Coordinator::SetSpec(Spec spec) {
  board_.spec = std::move(spec);
  relays_.Invalidate();
}

std::optional<LinkId> Coordinator::Attach(LinkId link, const pb::NodeHello& hello, Time now) {
  const auto same =
      std::ranges::find_if(nodes_, [&](const auto& node) { return node.second.address == hello.node(); });
  const std::optional<LinkId> other = same == nodes_.end() ? std::nullopt : std::optional(same->first);
  if (other) Detach(*other, now);
  nodes_[link] = {hello.node()};
  // The node may hold a store whose last member left under another coordinator.
  last_attended_ = last_attended_.value_or(now);
  trainer_.NoteVersion(std::min(std::max(hello.highest_version(), hello.commit().version()), kMaxVersion));
  recovery_.Attach(link, hello, board_.spec, now);
  if (board_.unshared_key == 0) board_.unshared_key = hello.commit().unshared_key();
  succession_.Learn(hello.commit());
  EvictRetired();
  retain_sent_.clear();
  Advance(now);
  return other;
}

// One may have come back before any node that knew better.
void Coordinator::EvictRetired() {
  std::vector<const Member*> retired;
  for (const auto& [rank, member] : trainer_.team().members()) {
    if (succession_.Retired(member.token)) retired.push_back(&member);
  }
  for (const Member* member : retired) Evict(trainer_.team(), *member, kSupersededAway);
}

void Coordinator::Evict(const Team& team, const Member& member, const std::string& how) {
  pb::Directive evict;
  evict.set_member(member.id);
  *evict.mutable_evict() = ToFailure(Superseded("rank ", member.rank, " of ", team.name(), " ", how, "."));
  post_(member.link, evict);
  Remove(member.id, how);
}

void Coordinator::Detach(LinkId link, Time now) {
  std::vector<uint64_t> lost;
  for (const auto& [id, seat] : seats_) {
    if (TeamOf(seat).members().at(seat.rank).link == link) lost.push_back(id);
  }
  for (uint64_t id : lost)
    Remove(id, absl::StrCat("was lost with the agent at ", nodes_[link].address), /*with_agent=*/true);
  nodes_.erase(link);
  recovery_.Detach(link);
  trainer_.staging().Forget(link);
  Advance(now);
}

// Advance looks at every member, so of a team's joins, calls or answers, only the last is followed by one.
void Coordinator::Handle(LinkId link, const pb::Event& event, Time now) {
  if (!nodes_.contains(link)) return;
  if (event.has_check()) {
    inquiries_.Open(link, event, board_.spec, now);
    return Advance(now);
  }
  if (event.has_staged()) {
    trainer_.staging().Note(link, event.staged());
    return Advance(now);
  }
  if (event.has_join()) {
    pb::Directive answer;
    answer.set_member(event.member());
    if (MayBeStale(event)) {
      answer.mutable_challenge()->set_admissions(admissions_);
      return post_(link, answer);
    }
    const absl::Status admitted = Admit(link, event.member(), event.join());
    if (admitted.ok()) {
      answer.mutable_outcome();
    } else {
      *answer.mutable_evict() = ToFailure(admitted);
    }
    post_(link, answer);
    if (admitted.ok() && !TeamOf(seats_.at(event.member())).complete()) return;
    return Advance(now);
  }

  // Whatever a superseded rank still sends ends here.
  const auto found = seats_.find(event.member());
  if (found == seats_.end()) return;
  const Seat seat = found->second;
  Team& team = TeamOf(seat);
  Member& member = team.members().at(seat.rank);
  if (member.link != link) return;

  const bool current = member.call && event.sequence() == member.sequence;
  if (event.has_leave()) {
    Remove(member.id, "left");
  } else if (event.has_call()) {
    OnCall(seat, member, event, now);
    if (team.InJointCall(member) && !team.all_called()) return;
  } else if (event.has_secured() && seat.replica != nullptr) {
    seat.replica->NoteSecured(member, event.secured(), board_);
  } else if (event.has_done() && current) {
    member.done = event.done();
    if (!team.all_done()) return;
  } else if (event.has_cancel() && current) {
    if (team.InJointCall(member)) Abort(seat, FromFailure(event.cancel()));
    member.call.reset();
  }
  Advance(now);
}

bool Coordinator::MayBeStale(const pb::Event& event) const {
  const pb::Join& join = event.join();
  const auto replica = replicas_.find({join.group(), join.replica()});
  const bool trainer = join.role() == pb::Join::TRAINER;
  if (join.resumed() || (!trainer && replica == replicas_.end())) return false;
  if (trainer) return succession_.HasRivalAfter(join, event.outlived());
  return std::ranges::any_of(replica->second.team().Rivals(join.rank(), join.world_size()),
                             [&](const Member* rival) {
                               return rival->token != join.token() && rival->admission > event.outlived();
                             });
}

absl::Status Coordinator::Admit(LinkId link, uint64_t id, const pb::Join& join) {
  RETURN_IF_ERROR(CheckJoin(board_.spec, join));
  absl::StatusOr<Layout> layout = ParseLayout(join.layout());
  if (!layout.ok()) return layout.status();
  if (seats_.contains(id)) Remove(id, "reconnected");

  Seat seat{nullptr, join.rank()};
  if (join.role() != pb::Join::TRAINER) {
    const std::pair key(join.group(), join.replica());
    seat.replica =
        &replicas_.try_emplace(key, key.first, key.second, board_.committed(), checks_, relays_, post_)
             .first->second;
  }
  Team& team = TeamOf(seat);
  const std::vector<const Member*> rivals = team.Rivals(join.rank(), join.world_size());
  const auto is_other = [&](const Member* rival) { return rival->token != join.token(); };
  const bool retired = seat.replica == nullptr && succession_.Retired(join.token());
  if (retired || (join.resumed() && std::ranges::any_of(rivals, is_other)))
    return Superseded("rank ", join.rank(), " of ", team.name(), " ", kSupersededAway, ".");
  for (const Member* rival : rivals) {
    Evict(team, *rival,
          absl::StrCat("was superseded by a process on ", nodes_[link].address, " that joined as rank ",
                       join.rank(), " of ", join.world_size()));
  }

  team.Add({.id = id,
            .link = link,
            .node = nodes_[link].address,
            .pod = join.pod(),
            .token = join.token(),
            .admission = ++admissions_,
            .rank = join.rank(),
            .layout = std::make_shared<Layout>(*std::move(layout)),
            .publishes = join.publishes(),
            .seen = join.seen(),
            .holds = std::min(join.holds(), join.seen()),
            .offloaded = join.offloaded(),
            .has_offloaded = join.offloaded()},
           join.world_size());
  seats_[id] = seat;
  departures_.Forget(KeyOf(seat), team.members().size() == 1);
  attended_ = true;
  relays_.Invalidate();
  trainer_.NoteVersion(join.seen());
  if (seat.replica == nullptr) {
    trainer_.Recount();
    succession_.Admit(join, admissions_);
  }
  return absl::OkStatus();
}

void Coordinator::Remove(uint64_t id, const std::string& how, bool with_agent) {
  const Seat seat = seats_.extract(id).mapped();
  Team& team = TeamOf(seat);
  const absl::Status cause = Unavailable("rank ", seat.rank, " of ", team.name(), " ", how, ".");
  base_orphaned_ |=
      seat.replica != nullptr && (team.members().at(seat.rank).has_offloaded ||
                                  board_.spec.KeepBaseOf(seat.replica->group()) == Spec::KeepBase::kAlways);
  team.Remove(seat.rank, cause);
  relays_.Invalidate();
  Abort(seat, cause);
  if (seat.replica != nullptr) seat.replica->Invalidate();
  const bool failing = !team.failure().empty() && (seat.replica == nullptr || seat.replica->failing());
  departures_.Note(KeyOf(seat), with_agent || failing,
                   failing && !with_agent ? team.failure() : std::string(cause.message()));
}

void Coordinator::Abort(const Seat& seat, const absl::Status& cause) {
  if (seat.replica != nullptr) {
    seat.replica->Abort(cause);
  } else {
    trainer_.Abort(cause);
  }
}

void Coordinator::OnCall(const Seat& seat, Member& member, const pb::Event& event, Time now) {
  const pb::Call& call = event.call();
  Team& team = TeamOf(seat);
  if (team.InJointCall(member))
    Abort(seat, Unavailable("rank ", seat.rank, " of ", team.name(), " gave its call up."));
  member.sequence = event.sequence();
  if (call.has_layout()) {
    absl::StatusOr<Layout> layout = ParseLayout(call.layout());
    if (!layout.ok()) return team.Answer(member, Failed(layout.status()));
    member.layout = std::make_shared<Layout>(*std::move(layout));
    member.plan_sent = member.holds = 0;
    member.following = false;
    relays_.Invalidate();
    if (seat.replica != nullptr) seat.replica->Invalidate();
  }
  member.call = call;
  member.call->clear_layout();
  member.called_at = now;
  member.done.reset();
  if (call.kind() == pb::Call::PUBLISH) member.publishes = call.publishes();
  if (call.kind() == pb::Call::WAIT || call.kind() == pb::Call::SERVE) ++board_.supply;
  if (seat.replica == nullptr) return;
  if (call.kind() == pb::Call::UPDATE) {
    member.plan_sent = event.plan_key();
    return seat.replica->set_overdue(false);
  }
  // Other calls are the rank's own affair, once its replica no longer counts as ready.
  if (call.kind() == pb::Call::OFFLOAD) {
    member.offloaded = member.has_offloaded = true;
    member.secured = call.version();
    relays_.Invalidate();
    seat.replica->Invalidate();
  } else if (call.kind() != pb::Call::SNAPSHOT) {
    member.holds = 0;
    seat.replica->Invalidate();
  }
  pb::Outcome newest;
  newest.set_version(board_.committed());
  newest.set_stored(board_.commit && board_.commit->stored);
  team.Answer(member, newest);
}

void Coordinator::Advance(Time now) {
  inquiries_.Advance(now);
  departures_.Advance(now);
  if (std::exchange(base_orphaned_, false)) orphans_until_ = now + board_.spec.timeout;
  if (orphans_until_ && now >= *orphans_until_) orphans_until_.reset();
  std::erase_if(replicas_, [](const auto& entry) { return entry.second.team().members().empty(); });
  // The replicas go first so that a publish sees their pins, and again so that they see its commit.
  const auto advance_replicas = [&] {
    for (auto& [key, replica] : replicas_) replica.Advance(board_, trainer_.team(), now);
  };
  trainer_.Replan();
  if (trainer_.has_opened()) recovery_.Forget();
  recovery_.Advance(board_, now);
  SendCommit();
  if (relays_.Review(board_.spec)) retain_sent_.clear();
  advance_replicas();
  SendRetain();
  trainer_.Advance(now);
  advance_replicas();
  checks_.Advance(now);
  ReleaseIfDeserted(now);
  SendRetain();
}

void Coordinator::SendCommit() {
  if (!board_.commit) return;
  pb::Directive directive;
  for (auto& [link, node] : nodes_) {
    if (std::exchange(node.commit_sent, board_.commit->version) == board_.commit->version) continue;
    if (!directive.has_committed()) {
      *directive.mutable_committed() = RecordOf(*board_.commit);
      succession_.AddTo(*directive.mutable_committed());
    }
    post_(link, directive);
  }
}

void Coordinator::SendRetain() {
  pb::Directive directive;
  pb::Retain& retain = *directive.mutable_retain();
  retain.set_committed(board_.committed());
  retain.set_floor(orphans_until_ && board_.commit ? board_.commit->previous : board_.committed());
  retain.set_closed(trainer_.closed());
  retain.set_delivered(trainer_.delivered());
  retain.set_base_wanted(board_.commit && !trainer_.WantingBase(*board_.commit).empty());
  for (const auto& [key, replica] : replicas_) {
    retain.set_floor(std::min(retain.floor(), replica.floor()));
    const uint64_t pin = replica.pinned();
    if (pin != 0 && std::ranges::find(retain.pinned(), pin) == retain.pinned().end()) retain.add_pinned(pin);
  }
  retain.set_spare(board_.spec.reject_non_finite != false && !retain.delivered() && !replicas_.empty());
  if (relays_.Review(board_.spec)) retain_sent_.clear();
  const std::string common = directive.SerializeAsString();
  if (std::exchange(retain_sent_, common) == common) return;
  relays_.Retain(retain);
  for (auto& [link, node] : nodes_) {
    relays_.SetFeeders(link, retain);
    const std::string state = directive.SerializeAsString();
    if (std::exchange(node.retain_sent, state) != state) post_(link, directive);
  }
}

void Coordinator::ReleaseIfDeserted(Time now) {
  // The last Advance may be long ago, if this process has been frozen.
  if (std::exchange(attended_, !seats_.empty())) last_attended_ = now;
  if (!last_attended_ || now < *last_attended_ + board_.spec.timeout) return;
  last_attended_.reset();
  board_.commit.reset();
  board_.copies_differ.clear();
  board_.detector_fallback.clear();
  recovery_.NoteRelease();
  pb::Directive release;
  release.mutable_release();
  for (const auto& [link, node] : nodes_) post_(link, release);
}

}  // namespace weightsync
