# Safety rules that scripts/mutate takes out, one at a time. `old` occurs once in `file`, a source that is not a
# header, and `new` takes its place.

commit-all-ranks:
  rule: A version is committed only when every rank has finished.
  file: agent/sync/coordinator/trainer.cc
  old: "if (!team_.all_done()) {"
  new: "if (!team_.members().begin()->second.done) {"

commit-same-step:
  rule: Every rank must publish the same step.
  file: agent/sync/coordinator/trainer.cc
  old: "if (StepOf(member) != StepOf(first)) {"
  new: "if (false) {"

lost-rank-aborts:
  rule: A rank that is lost or replaced aborts its team's work.
  file: agent/sync/coordinator/coordinator.cc
  old: "Abort(seat, cause);"
  new: ""

superseded-stays-out:
  rule: A superseded rank cannot come back.
  file: agent/sync/coordinator/coordinator.cc
  old: "|| (join.resumed() && "
  new: "|| (false && "

retired:
  rule: A trainer rank that was superseded stays so, even when its successor is away.
  file: agent/sync/coordinator/coordinator.cc
  old: "if (retired || "
  new: "if (false || "

dead-joiner:
  rule: A join that comes late cannot supersede a rank that is newer.
  file: agent/sync/coordinator/coordinator.cc
  old: "if (MayBeStale(event)) {"
  new: "if (false) {"

late-done:
  rule: Work that was done for an earlier call does not count.
  file: agent/sync/coordinator/coordinator.cc
  old: "event.has_done() && current"
  new: "event.has_done() && member.call"

versions-rise:
  rule: A new coordinator numbers versions above those that the nodes have seen.
  file: agent/sync/coordinator/coordinator.cc
  old: "std::max(hello.highest_version(), hello.commit().version())"
  new: "uint64_t{0}"

commit-taken-up:
  rule: A new coordinator completes a commit that any agent has seen.
  file: agent/sync/coordinator/coordinator.cc
  old: "recovery_.Advance(board_, now);"
  new: ""

fill-deadline:
  rule: The coordinator's wait for a trainer rank has a deadline.
  file: agent/sync/coordinator/trainer.cc
  old: "deadline_ = now + spec.timeout + kGrace;"
  new: "deadline_ = Time::max();"

round-all-ranks:
  rule: An update succeeds on no rank until every rank has verified.
  file: agent/sync/coordinator/replica.cc
  old: "state_ != State::kStalled && team_.all_done()"
  new: "state_ != State::kStalled && team_.members().begin()->second.done"

unready-first:
  rule: A replica is marked unready before its first write.
  file: agent/sync/coordinator/replica.cc
  old: "ready_ &= !write_;"
  new: ""

round-pins:
  rule: A round pins its version.
  file: agent/sync/coordinator/replica.cc
  old: "return reading ? commit_.version : 0;"
  new: "return 0;"

torn-engine-read:
  rule: After a failed update, the agent forgets what it knew of the engine.
  file: agent/sync/rank_engine.cc
  old: "void Rank::Doubt() {\n  sink_.Forget();"
  new: "void Rank::Doubt() {"

trainer-moved-on:
  rule: A trainer's weights that have moved on are not served as an older version.
  file: agent/sync/origin.cc
  old: "return fingerprint == read.target ?"
  new: "return true ?"

frame-checksum:
  rule: A frame from another node must pass its checksum.
  file: agent/sync/fetch.cc
  old: "local ? Checksummed::kNo : Checksummed::kYes"
  new: "Checksummed::kNo"

read-back:
  rule: A piece that fails verification is sent again.
  file: agent/sync/sink.cc
  old: "if (!damaged.ok() || damaged->empty()) return damaged.status();"
  new: "return damaged.status();"

other-link-closed:
  rule: When a node has two links, the one that is given up is closed.
  file: agent/server/coordinator_host.cc
  old: "links_[*other]->Close();"
  new: ";"
