// An engine rank's calls.

#include "agent/sync/rank.h"
#include "agent/sync/receipt.h"
#include "agent/sync/report.h"

namespace weightsync {
namespace {

// Preparing only saves time, so a source that is silent may hold it up for this share of the timeout.
constexpr int kPreparingShare = 8;

}  // namespace

// One call of update, over all its rounds.
struct Rank::Updating {
  const pb::Call& call;
  bool own_load;
  bool asleep;          // What it has offloaded is not back yet.
  bool paused = false;  // before_update has run, and after_update has not.
  bool verified = false;
  bool startup = false;  // The present audit is a start-up audit.
  bool untrained = false;
  Time paused_at;
  Tally tally;
};

void Rank::Prepare() {
  lookahead_.Run([this](uint64_t version, Interrupt& interrupt) {
    sink_.Prepare(version, {Clock::now() + node_->spec()->timeout / kPreparingShare, interrupt});
  });
}

absl::StatusOr<pb::Report> Rank::Update(const pb::Call& call) {
  Updating update{call, call.own_load(), call.offloaded()};
  update.tally.waking = call.offloaded();
  std::optional<Time> deadline;
  sink_.Age();
  while (true) {
    const absl::StatusOr<pb::Directive> directive = NextDirective();
    if (!directive.ok()) return directive.status();
    update.tally.stopwatch.Lap("wait");
    if (directive->has_outcome()) return Conclude(directive->outcome(), update);
    if (directive->has_prove()) {
      RETURN_IF_ERROR(Prove(update));
      continue;
    }
    // Each audit has a timeout of its own.
    if (directive->round().has_audit() && !auditor_.auditing()) deadline.reset();
    const Wait wait{deadline.value_or(Clock::now() + spec_->timeout), exchange_->interrupt};
    deadline = wait.deadline;
    in_round_ = true;
    RETURN_IF_ERROR(directive->has_round() ? RunRound(directive->round(), update, wait)
                                           : Finish(update, wait));
  }
}

absl::Status Rank::RunRound(const pb::Round& round, Updating& update, const Wait& wait) {
  Tally& tally = update.tally;
  update.verified = round.verify();
  // With no hook the engine stands still already, so it is sooner done if decoding and writing overlap.
  if (round.write() && !update.paused && update.call.has_hook() && !round.has_plan() && !round.wake() &&
      !round.whole()) {
    sink_.Prepare(round.version(),
                  {std::min(wait.deadline, Clock::now() + spec_->timeout / kPreparingShare), wait.interrupt});
    tally.stopwatch.Lap("prepare");
  }
  // Before anything can fail, and on every rank alike, because a hook may be a collective.
  if (round.write() && !update.paused) RETURN_IF_ERROR(Pause(update, wait));
  if (round.has_plan()) RETURN_IF_ERROR(Replan(round, wait));
  if (update.call.offloaded() && (round.wake() || round.has_plan()))
    RETURN_IF_ERROR(offloader_.Confirm(wait));
  if (round.wake() || round.sample()) {
    pb::Done done;
    if (round.sample() && update.call.fresh()) RETURN_IF_ERROR(Sample({}, wait, done));
    SendDone(done);
    return absl::OkStatus();
  }
  if (std::exchange(has_adapter_, !round.adapter().empty()) || has_adapter_) {
    pb::Hook hook;
    hook.set_adapter(round.adapter());
    hook.mutable_exclude()->Add(spec_->exclude.begin(), spec_->exclude.end());
    RETURN_IF_ERROR(port_.pump->RunHook(pb::Hook::ADOPT, wait, std::move(hook)).status());
  }
  offloader_.Claim(*spec_, round.version(), tally);
  if (round.has_audit()) RETURN_IF_ERROR(BeginAudit(round, update, wait));

  absl::StatusOr<pb::Done> done = sink_.Run(round, auditor_.rescue(), wait, tally);
  if (!done.ok()) return done.status();
  if (done->missing().empty() && !done->dirty())
    RETURN_IF_ERROR(offloader_.Replenish(round.version(), wait, tally));
  done->set_repaired(tally.first_repaired);
  SendDone(*done);
  return absl::OkStatus();
}

absl::Status Rank::Prove(Updating& update) {
  const absl::StatusOr<bool> honoured =
      Honours(port_, update.call.receipt(), {Clock::now() + spec_->timeout, exchange_->interrupt});
  if (!honoured.value_or(false)) Doubt();
  if (!honoured.ok()) return honoured.status();
  update.tally.stopwatch.Lap("survey");
  pb::Done done;
  done.set_dirty(!*honoured);
  SendDone(done);
  return absl::OkStatus();
}

absl::Status Rank::Pause(Updating& update, const Wait& wait) {
  update.paused = true;
  update.paused_at = Clock::now();
  Stand(held_, false);
  node_->link().SetHolds(id_, 0);
  RETURN_IF_ERROR(RunHook(pb::Hook::BEFORE_UPDATE, wait));
  update.tally.stopwatch.Lap("before_update");
  if (std::exchange(update.asleep, false)) {
    const absl::StatusOr<bool> own_load = offloader_.Wake({*spec_, wait});
    if (!own_load.ok()) return own_load.status();
    update.own_load &= *own_load;
    update.tally.stopwatch.Lap("wake");
  }
  const absl::StatusOr<bool> healed =
      auditor_.BeforeWrite(update.call.spare() && !update.call.offloaded(), {*spec_, wait});
  update.own_load |= healed.value_or(false);
  return healed.status();
}

absl::Status Rank::Replan(const pb::Round& round, const Wait& wait) {
  if (port_.layout->loader) {
    const absl::StatusOr<Layout> loaded = ParseLayout(round.plan().loaded());
    if (!loaded.ok()) return loaded.status();
    sink_.DropPlan();
    Layout own = *port_.layout;
    own.shards.resize(port_.own_shards());
    port_.layout = std::make_shared<Layout>(Concatenate(own, *loaded));
    port_.loaded = loaded->shards.size();
    port_.loading = round.plan().loading();
    pb::Hook hook;
    hook.set_streamed(port_.streams());
    *hook.mutable_layout() = round.plan().loaded();
    RETURN_IF_ERROR(RunHook(pb::Hook::ALLOCATE, wait, std::move(hook)));
  }
  return sink_.Replan(round.plan(), round.plan_key());
}

absl::Status Rank::BeginAudit(const pb::Round& round, Updating& update, const Wait& wait) {
  pb::Audit audit = round.audit();
  update.startup = audit.kind() == pb::Audit::STARTUP;
  update.untrained = audit.untrained();
  const bool own_load = update.startup && update.own_load;
  // A base that is about to be overwritten may have been loaded rightly, and registered wrongly.
  if (own_load && audit.adapter_only() && !auditor_.auditing()) {
    const absl::StatusOr<bool> lacks = sink_.LacksBase(round, wait, update.tally);
    if (!lacks.ok()) return lacks.status();
    audit.set_adapter_only(!*lacks);
  }
  scrambled_in_call_ = true;
  RETURN_IF_ERROR(auditor_.Begin(audit, own_load, {*spec_, wait}));
  update.tally.stopwatch.Lap("reset");
  return absl::OkStatus();
}

absl::Status Rank::Finish(Updating& update, const Wait& wait) {
  update.paused = false;
  RETURN_IF_ERROR(RunHook(pb::Hook::AFTER_UPDATE, wait));
  update.tally.stopwatch.Lap("after_update");
  node_->stats().Observe(metric::kEnginePause, Seconds(Clock::now() - update.paused_at));
  pb::Done done;
  if (auditor_.auditing()) {
    absl::StatusOr<pb::Finding> concluded = auditor_.Conclude({*spec_, wait});
    if (!concluded.ok()) return concluded.status();
    pb::Finding& finding = *done.mutable_finding() = *std::move(concluded);
    if (finding.kind() == pb::Finding::MATCHED && update.startup && update.call.fresh() && !update.own_load) {
      finding.set_kind(update.untrained ? pb::Finding::FAILED : pb::Finding::DIFFERED);
      finding.set_message(
          absl::StrCat(port_.name, " had lost its own load to an update or an offload that was cut short.",
                       update.untrained ? " Restart the engine." : ""));
    } else if (finding.kind() == pb::Finding::MATCHED) {
      finding.set_message(RescueNote(update.tally));
    }
    update.tally.stopwatch.Lap("compare");
  }
  SendDone(done);
  return absl::OkStatus();
}

absl::StatusOr<pb::Report> Rank::Conclude(const pb::Outcome& outcome, Updating& update) {
  if (outcome.wake()) {  // There is no version, so it wakes to its own load.
    const Wait wait{Clock::now() + spec_->timeout, exchange_->interrupt};
    RETURN_IF_ERROR(Pause(update, wait));
    if (update.call.offloaded()) RETURN_IF_ERROR(offloader_.Confirm(wait));
    RETURN_IF_ERROR(RunHook(pb::Hook::AFTER_UPDATE, wait));
  }
  offloader_.Woken();
  const bool reached = outcome.version() != 0 && !outcome.kept();
  if (reached) sink_.Reached(outcome.version(), update.tally);
  if (outcome.version() != 0) node_->link().SetHolds(id_, outcome.version());
  Stand(outcome.version(), outcome.version() != 0);
  if (auto& check = auditor_.report()) check->set_result(outcome.audit());
  const char* proof = !update.verified ? "no" : port_.loaded > 0 ? "loader-input" : "memory";
  if (outcome.kept()) proof = update.call.receipt().loaded() ? "no" : "memory";
  update.tally.base_unchecked =
      reached && spec_->lora == Spec::Lora::kAdapter && port_.loaded > 0 && port_.own_shards() == 0;
  pb::Report report = UpdateReport(outcome, update.tally, *spec_, proof, node_->stats());
  if (outcome.version() != 0)
    *report.mutable_receipt() = reached ? sink_.Receipt(outcome) : update.call.receipt();
  report.set_elements(sink_.elements());
  return report;
}

absl::Status Rank::RunHook(pb::Hook::Kind kind, const Wait& wait, pb::Hook hook) {
  const absl::StatusOr<pb::Ack> ack = port_.pump->RunHook(kind, wait, std::move(hook));
  if (!ack.ok()) return ack.status();
  sink_.Age();
  if (ack->moved()) sink_.Forget();
  return absl::OkStatus();
}

absl::StatusOr<pb::Report> Rank::RunAlone(const pb::Call& call, const pb::Outcome& newest) {
  const pb::Call::Kind kind = call.kind();
  const std::shared_ptr<Exchange> exchange = exchange_;  // Withdraw makes another.
  const Wait wait{Clock::now() + spec_->timeout, exchange->interrupt};
  // A copy of scrambled memory would take the place of the last good one.
  const bool copies = kind == pb::Call::SNAPSHOT || kind == pb::Call::RESET;
  if (call.spare() && (kind == pb::Call::OFFLOAD || (copies && auditor_.rescue() == nullptr)))
    return SpecError(port_.name, " has been reset, and is not whole again. Call update() first.");
  if (kind != pb::Call::OFFLOAD) {
    RETURN_IF_ERROR(auditor_.Run(kind, {*spec_, wait}, [&] { return Withdraw(kind, 0); }));
    return pb::Report();
  }
  absl::StatusOr<Offloader::Secured> secured =
      offloader_.Offload(held_, newest, call.own_load(), {*spec_, wait});
  if (!secured.ok()) return secured.status();
  RETURN_IF_ERROR(Withdraw(kind, secured->version));
  offloader_.Sleep(secured->version != 0);
  return secured->report;
}

absl::Status Rank::Withdraw(pb::Call::Kind kind, uint64_t secured) {
  pb::Call call;
  call.set_kind(kind);
  call.set_version(secured);
  call.set_offloaded(kind == pb::Call::OFFLOAD);
  exchange_ = node_->link().Call(id_, call, sink_.plan_key());
  RETURN_IF_ERROR(NextDirective().status());
  if (call.offloaded()) {
    Stand(0, false);
  } else {
    Doubt();
  }
  return absl::OkStatus();
}

void Rank::Doubt() {
  sink_.Forget();
  Stand(0, false);
  node_->link().SetHolds(id_, 0);
}

}  // namespace weightsync
