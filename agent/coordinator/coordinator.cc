#include "agent/coordinator/coordinator.h"

#include "agent/coordinator/admission.h"
#include "common/protocol.h"
#include "common/status.h"

namespace weightsync::coordinator {

constexpr char kSupersededAway[] = "was superseded while it was disconnected";

Coordinator::Coordinator(Spec spec, uint64_t incarnation, Post post)
    : post_(std::move(post)), sync_{std::move(spec), incarnation} {}

void Coordinator::SetSpec(Spec spec) {
  sync_.spec = std::move(spec);
  topology_stale_ = true;
}

std::optional<ConnectionId> Coordinator::Attach(ConnectionId connection, const pb::NodeHello& hello,
                                                Time now) {
  const auto same =
      std::ranges::find_if(nodes_, [&](const auto& node) { return node.second.address == hello.node(); });
  const std::optional<ConnectionId> other = same == nodes_.end() ? std::nullopt : std::optional(same->first);
  if (other) Detach(*other, now);
  nodes_[connection] = {hello.node()};
  // The node may hold a store whose last member left under another coordinator.
  last_attended_ = last_attended_.value_or(now);
  trainer_.NoteVersion(std::min(std::max(hello.highest_version(), hello.commit().version()), kMaxVersion));
  recovery_.Attach(connection, hello, sync_.spec, now);
  if (sync_.unshared_key == 0) sync_.unshared_key = hello.commit().unshared_key();
  fencing_.Learn(hello.commit());
  EvictRetired();
  retain_sent_.clear();
  Advance(now);
  return other;
}

// A superseded rank may have joined again before any node that knew it was superseded.
void Coordinator::EvictRetired() {
  std::vector<const Member*> retired;
  for (const auto& [rank, member] : trainer_.ranks().members()) {
    if (fencing_.Retired(member.token)) retired.push_back(&member);
  }
  for (const Member* member : retired) Evict(trainer_.ranks(), *member, kSupersededAway);
}

void Coordinator::Evict(const RankGroup& ranks, const Member& member, const std::string& how) {
  pb::Directive evict;
  evict.set_member(member.id);
  *evict.mutable_evict() = ToFailure(Superseded("rank ", member.rank, " of ", ranks.name(), " ", how, "."));
  post_(member.connection, evict);
  Remove(member.id, how);
}

void Coordinator::Detach(ConnectionId connection, Time now) {
  std::vector<uint64_t> lost;
  for (const auto& [id, ref] : members_) {
    if (RanksOf(ref).members().at(ref.rank).connection == connection) lost.push_back(id);
  }
  for (uint64_t id : lost)
    Remove(id, absl::StrCat("was lost with the agent at ", nodes_[connection].address), /*with_agent=*/true);
  nodes_.erase(connection);
  recovery_.Detach(connection);
  trainer_.prefetch().Forget(connection);
  Advance(now);
}

// Advance looks at every member, so of a group's joins, calls or answers, only the last is followed by one.
void Coordinator::Handle(ConnectionId connection, const pb::Event& event, Time now) {
  if (!nodes_.contains(connection)) return;
  if (event.has_check()) {
    check_requests_.Open(connection, event, sync_.spec, now);
    return Advance(now);
  }
  if (event.has_prefetched()) {
    trainer_.prefetch().Note(connection, event.prefetched());
    return Advance(now);
  }
  if (event.has_join()) {
    pb::Directive answer;
    answer.set_member(event.member());
    if (MayBeStale(event)) {
      answer.mutable_challenge()->set_admissions(admissions_);
      return post_(connection, answer);
    }
    const absl::Status admitted = Admit(connection, event.member(), event.join());
    if (admitted.ok()) {
      answer.mutable_outcome();
    } else {
      *answer.mutable_evict() = ToFailure(admitted);
    }
    post_(connection, answer);
    if (admitted.ok() && !RanksOf(members_.at(event.member())).complete()) return;
    return Advance(now);
  }

  // Whatever a superseded rank still sends ends here.
  const auto found = members_.find(event.member());
  if (found == members_.end()) return;
  const MemberRef ref = found->second;
  RankGroup& ranks = RanksOf(ref);
  Member& member = ranks.members().at(ref.rank);
  if (member.connection != connection) return;

  const bool current = member.call && event.sequence() == member.sequence;
  if (event.has_leave()) {
    Remove(member.id, "left");
  } else if (event.has_call()) {
    OnCall(ref, member, event, now);
    if (ranks.InJointCall(member) && !ranks.all_called()) return;
  } else if (event.has_secured() && ref.replica != nullptr) {
    ref.replica->NoteSecured(member, event.secured(), sync_);
  } else if (event.has_done() && current) {
    member.done = event.done();
    if (!ranks.all_done()) return;
  } else if (event.has_cancel() && current) {
    if (ranks.InJointCall(member)) Abort(ref, FromFailure(event.cancel()));
    member.call.reset();
  }
  Advance(now);
}

bool Coordinator::MayBeStale(const pb::Event& event) const {
  const pb::Join& join = event.join();
  const auto replica = replicas_.find({join.group(), join.replica()});
  const bool trainer = join.role() == pb::Join::TRAINER;
  if (join.resumed() || (!trainer && replica == replicas_.end())) return false;
  if (trainer) return fencing_.HasRivalAfter(join, event.outlived());
  const std::vector<const Member*> rivals = replica->second.ranks().Rivals(join.rank(), join.world_size());
  return std::ranges::any_of(rivals, [&](const Member* rival) {
    return rival->token != join.token() && rival->admission > event.outlived();
  });
}

absl::StatusOr<std::shared_ptr<const Layout>> Coordinator::Share(const pb::Layout& message) {
  ASSIGN_OR_RETURN(Layout parsed, plan::ParseLayout(message));
  std::erase_if(layouts_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<const Layout>& known = layouts_[parsed.hash];
  std::shared_ptr<const Layout> layout = known.lock();
  if (layout == nullptr) known = layout = std::make_shared<Layout>(std::move(parsed));
  return layout;
}

int64_t Coordinator::PlanBytes() const {
  int64_t shards = sync_.plans() != nullptr ? sync_.plans()->QuantizedShards() : 0;
  for (const auto& [hash, known] : layouts_) {
    if (const std::shared_ptr<const Layout> layout = known.lock())
      shards += std::ssize(layout->shards) + layout->aliases;
  }
  return shards * kCoordinatorBytesPerShard;
}

absl::Status Coordinator::Admit(ConnectionId connection, uint64_t id, const pb::Join& join) {
  RETURN_IF_ERROR(CheckJoin(sync_.spec, join));
  ASSIGN_OR_RETURN(const std::shared_ptr<const Layout> layout, Share(join.layout()));
  if (members_.contains(id)) Remove(id, "reconnected");

  MemberRef ref{nullptr, join.rank()};
  if (join.role() != pb::Join::TRAINER) {
    const std::pair key(join.group(), join.replica());
    const auto announce = [this] {
      topology_stale_ = true;
      SendRetain();
    };
    ref.replica =
        &replicas_.try_emplace(key, key.first, key.second, sync_.committed(), checks_, announce, post_)
             .first->second;
  }
  RankGroup& ranks = RanksOf(ref);
  const std::vector<const Member*> rivals = ranks.Rivals(join.rank(), join.world_size());
  const auto is_other = [&](const Member* rival) { return rival->token != join.token(); };
  const bool retired = ref.replica == nullptr && fencing_.Retired(join.token());
  if (retired || (join.resumed() && std::ranges::any_of(rivals, is_other)))
    return Superseded("rank ", join.rank(), " of ", ranks.name(), " ", kSupersededAway, ".");
  for (const Member* rival : rivals) {
    Evict(
        ranks, *rival,
        absl::StrCat("was superseded by a process ", Whereabouts(join.pod_name(), nodes_[connection].address),
                     " that joined as rank ", join.rank(), " of ", join.world_size()));
  }

  ranks.Add({.id = id,
             .connection = connection,
             .node = nodes_[connection].address,
             .pod = join.pod(),
             .pod_name = join.pod_name(),
             .token = join.token(),
             .admission = ++admissions_,
             .rank = join.rank(),
             .layout = layout,
             .publishes = join.publishes(),
             .seen = join.seen(),
             .holds = std::min(join.holds(), join.seen()),
             .offloaded = join.offloaded(),
             .has_offloaded = join.offloaded()},
            join.world_size());
  members_[id] = ref;
  departures_.Forget(KeyOf(ref), ranks.members().size() == 1);
  attended_ = true;
  topology_stale_ = true;
  trainer_.NoteVersion(join.seen());
  if (ref.replica == nullptr) {
    trainer_.Recount();
    fencing_.Admit(join, admissions_);
  }
  return absl::OkStatus();
}

void Coordinator::Remove(uint64_t id, const std::string& how, bool with_agent) {
  const MemberRef ref = members_.extract(id).mapped();
  RankGroup& ranks = RanksOf(ref);
  const absl::Status cause = Unavailable("rank ", ref.rank, " of ", ranks.name(), " ", how, ".");
  copy_orphaned_ |=
      ref.replica != nullptr && (ranks.members().at(ref.rank).has_offloaded ||
                                 sync_.spec.KeepBaseOf(ref.replica->group()) == Spec::KeepBase::kAlways);
  ranks.Remove(ref.rank, cause);
  topology_stale_ = true;
  Abort(ref, cause);
  if (ref.replica != nullptr) ref.replica->Invalidate();
  const bool failing = !ranks.failure().empty() && (ref.replica == nullptr || ref.replica->failing());
  departures_.Note(KeyOf(ref), with_agent || failing,
                   failing && !with_agent ? ranks.failure() : std::string(cause.message()));
}

void Coordinator::OnCall(const MemberRef& ref, Member& member, const pb::Event& event, Time now) {
  const pb::Call& call = event.call();
  RankGroup& ranks = RanksOf(ref);
  if (ranks.InJointCall(member))
    Abort(ref, Unavailable("rank ", ref.rank, " of ", ranks.name(), " gave its call up."));
  member.sequence = event.sequence();
  if (call.has_layout()) {
    const absl::StatusOr<std::shared_ptr<const Layout>> layout = Share(call.layout());
    if (!layout.ok()) return ranks.Answer(member, Failed(layout.status()));
    member.layout = *layout;
    member.plan_sent = member.holds = 0;
    member.following = false;
    topology_stale_ = true;
    if (ref.replica != nullptr) ref.replica->Invalidate();
  }
  member.call = call;
  member.call->clear_layout();
  member.called_at = now;
  member.done.reset();
  if (call.kind() == pb::Call::PUBLISH) member.publishes = call.publishes();
  if (call.kind() == pb::Call::WAIT || call.kind() == pb::Call::SERVE) ++sync_.source_changes;
  if (ref.replica == nullptr) return;
  if (call.kind() == pb::Call::UPDATE) {
    member.plan_sent = event.plan_key();
    return ref.replica->set_overdue(false);
  }
  // The other calls involve no other rank. They only mark the replica as not ready.
  if (call.kind() == pb::Call::OFFLOAD) {
    member.offloaded = member.has_offloaded = true;
    member.secured = call.version();
    topology_stale_ = true;
    ref.replica->Invalidate();
  } else if (call.kind() != pb::Call::SNAPSHOT) {
    member.holds = 0;
    ref.replica->Invalidate();
  }
  pb::Outcome newest;
  newest.set_version(sync_.committed());
  if (sync_.commit && sync_.commit->record.stored()) newest.set_kind(pb::Outcome::STORED);
  ranks.Answer(member, newest);
}

void Coordinator::Advance(Time now) {
  check_requests_.Advance(now);
  departures_.Advance(now);
  if (std::exchange(copy_orphaned_, false)) orphans_until_ = now + sync_.spec.timeout;
  if (orphans_until_ && now >= *orphans_until_) orphans_until_.reset();
  std::erase_if(replicas_, [](const auto& entry) { return entry.second.ranks().members().empty(); });
  // The replicas go first so that a publish sees their pins, and again so that they see its commit.
  const auto advance_replicas = [&] {
    for (auto& [key, replica] : replicas_) replica.Advance(sync_, trainer_.ranks(), now);
  };
  trainer_.Replan();
  if (trainer_.has_opened()) recovery_.Forget();
  recovery_.Advance(sync_, now);
  SendCommit();
  // A round that began before its node knew its place would go to the trainer's nodes.
  if (topology_stale_) SendRetain();
  advance_replicas();
  SendRetain();
  trainer_.Advance(now);
  advance_replicas();
  checks_.Advance(now);
  ReleaseIfDeserted(now);
  SendRetain();
}

void Coordinator::OnCommit() {
  fencing_.NoteCommit(trainer_.ranks());
  SendCommit();
}

void Coordinator::SendCommit() {
  if (!sync_.commit) return;
  pb::Directive directive;
  for (auto& [connection, node] : nodes_) {
    if (std::exchange(node.commit_sent, sync_.committed()) == sync_.committed()) continue;
    if (!directive.has_committed()) {
      *directive.mutable_committed() = sync_.commit->record;
      fencing_.AddTo(*directive.mutable_committed());
    }
    post_(connection, directive);
  }
}

void Coordinator::SendRetain() {
  pb::Directive directive;
  pb::Retain& retain = *directive.mutable_retain();
  retain.set_committed(sync_.committed());
  retain.set_floor(orphans_until_ && sync_.commit ? sync_.commit->record.previous() : sync_.committed());
  retain.set_closed(trainer_.closed());
  retain.set_delivery(trainer_.Delivery());
  retain.set_frozen_wanted(sync_.commit && !trainer_.WantingFrozen(*sync_.commit).empty());
  for (const auto& [key, replica] : replicas_) {
    retain.set_floor(std::min(retain.floor(), replica.floor()));
    const uint64_t pin = replica.pinned();
    if (pin != 0 && std::ranges::find(retain.pinned(), pin) == retain.pinned().end()) retain.add_pinned(pin);
  }
  retain.set_spare(sync_.spec.reject_non_finite != false && retain.delivery() != pb::Retain::DELIVERED &&
                   !replicas_.empty());
  if (std::exchange(topology_stale_, false)) {
    topology_.Rebuild(replicas_, sync_);
    retain_sent_.clear();
  }
  const std::string common = directive.SerializeAsString();
  if (std::exchange(retain_sent_, common) == common) return;
  for (auto& [connection, node] : nodes_) {
    pb::Directive own = directive;
    topology_.Describe(connection, *own.mutable_retain());
    const std::string state = own.SerializeAsString();
    if (std::exchange(node.retain_sent, state) != state) post_(connection, std::move(own));
  }
}

void Coordinator::ReleaseIfDeserted(Time now) {
  // The last Advance may be long ago, if this process has been frozen.
  if (std::exchange(attended_, !members_.empty())) last_attended_ = now;
  if (!last_attended_ || now < *last_attended_ + sync_.spec.timeout) return;
  last_attended_.reset();
  sync_.commit.reset();
  trainer_.Release();
  sync_.detector_fallback.clear();
  recovery_.NoteRelease();
  pb::Directive release;
  release.mutable_release();
  for (const auto& [connection, node] : nodes_) post_(connection, release);
}

}  // namespace weightsync::coordinator
