# Safety rules that scripts/mutate takes out, one at a time. `old` occurs once in `file`, a source that is not a
# header, and `new` takes its place.

commit-all-ranks:
  rule: A version is committed only when every rank has finished.
  file: agent/coordinator/trainer.cc
  old: "if (!ranks_.all_done()) {"
  new: "if (!ranks_.members().begin()->second.done) {"

commit-same-step:
  rule: Every rank must publish the same step.
  file: agent/coordinator/trainer.cc
  old: "if (StepOf(member) != StepOf(first)) {"
  new: "if (false) {"

lost-rank-aborts:
  rule: A rank that is lost or replaced aborts the work of its trainer or replica.
  file: agent/coordinator/coordinator.cc
  old: "Abort(ref, cause);"
  new: ""

superseded-stays-out:
  rule: A superseded rank cannot come back.
  file: agent/coordinator/coordinator.cc
  old: "|| (join.resumed() && "
  new: "|| (false && "

retired:
  rule: A trainer rank that was superseded stays so, even when its successor is away.
  file: agent/coordinator/coordinator.cc
  old: "if (retired || "
  new: "if (false || "

dead-joiner:
  rule: A join that comes late cannot supersede a rank that is newer.
  file: agent/coordinator/coordinator.cc
  old: "if (MayBeStale(event)) {"
  new: "if (false) {"

late-done:
  rule: Work that was done for an earlier call does not count.
  file: agent/coordinator/coordinator.cc
  old: "event.has_done() && current"
  new: "event.has_done() && member.call"

versions-rise:
  rule: A new coordinator numbers versions above those that the nodes have seen.
  file: agent/coordinator/coordinator.cc
  old: "std::max(hello.highest_version(), hello.commit().version())"
  new: "uint64_t{0}"

commit-taken-up:
  rule: A new coordinator completes a commit that any agent has seen.
  file: agent/coordinator/coordinator.cc
  old: "recovery_.Advance(sync_, now);"
  new: ""

fill-deadline:
  rule: The coordinator's wait for a trainer rank has a deadline.
  file: agent/coordinator/trainer.cc
  old: "deadline_ = now + sync_.spec.timeout + kGrace;"
  new: "deadline_ = Time::max();"

round-all-ranks:
  rule: An update succeeds on no rank until every rank has verified.
  file: agent/coordinator/replica.cc
  old: "state_ != State::kStalled && ranks_.all_done()"
  new: "state_ != State::kStalled && ranks_.members().begin()->second.done"

unready-first:
  rule: A replica is marked unready before its first write.
  file: agent/coordinator/replica.cc
  old: "ready_ &= !writes;"
  new: ""

round-pins:
  rule: A round pins its version.
  file: agent/coordinator/replica.cc
  old: "return reading ? commit_.version() : 0;"
  new: "return 0;"

torn-engine-read:
  rule: After a failed update, the agent forgets what it knew of the engine.
  file: agent/update/engine_rank.cc
  old: "void EngineRank::Invalidate(RankCall& call) {\n  engine_.verifier.Forget();"
  new: "void EngineRank::Invalidate(RankCall& call) {"

trainer-moved-on:
  rule: A trainer's weights that have moved on are not served as an older version.
  file: agent/publish/piece_server.cc
  old: "} else if (fingerprint != request.target) {\n    return std::nullopt;"
  new: "} else if (fingerprint != request.target) {\n    fingerprint = request.target;"

frame-checksum:
  rule: A frame from another node must pass its checksum.
  file: agent/distribute/peer_source.cc
  old: "local ? delta::Checksummed::kNo : delta::Checksummed::kYes"
  new: "delta::Checksummed::kNo"

read-back:
  rule: A piece that fails verification is sent again.
  file: agent/update/engine_updater.cc
  old: "if (damaged.empty()) return absl::OkStatus();"
  new: "return absl::OkStatus();"

other-connection-closed:
  rule: When a node has two connections, the one that is given up is closed.
  file: agent/server/coordinator_host.cc
  old: "connections_[*other]->Close();"
  new: ";"

loader-batch-whole:
  rule: A loader is not given a batch in which a piece is missing.
  file: agent/update/engine_updater.cc
  old: "if (writer.missing()) return memory.RunHook("
  new: "if (false) return memory.RunHook("

load-on-wake:
  rule: An engine that its loader fills is loaded again when it wakes.
  file: agent/update/engine_updater.cc
  old: "if (!writer.missing() && engine_.memory.loads_in_batches())"
  new: "if (!writer.missing() && engine_.memory.loads_in_batches() && !round.stats.waking)"

frozen-not-resent:
  rule: fullEvery does not send the frozen weights again.
  file: agent/update/engine_updater.cc
  old: "if (resends && !table_.frozen(i)) {"
  new: "if (resends) {"

adopt-each-version:
  rule: An engine is given the adapter's configuration of every version, and not only of the first.
  file: agent/update/engine_rank.cc
  old: "if (std::exchange(has_adapter_, !directive.adapter().empty()) || has_adapter_) {"
  new: "if (!std::exchange(has_adapter_, !directive.adapter().empty()) && has_adapter_) {"

no-relay-cycle:
  rule: A node is never told to fetch from itself.
  file: agent/coordinator/topology.cc
  old: "if (holders[i] != node) chain"
  new: "chain"

release-frees:
  rule: A sync with no members gives the trainer's store back.
  file: agent/node/node.cc
  old: "trainer_store_.Release();"
  new: ""
