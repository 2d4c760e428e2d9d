#include "agent/update/engine_rank.h"

#include "absl/strings/match.h"
#include "agent/coordinator/sync_state.h"
#include "agent/update/rank_digest.h"
#include "common/text.h"

namespace weightsync::update {

// Preparing only saves time, so a source that is silent may hold it up for this share of the timeout.
constexpr int kPreparingShare = 8;
// The same for connecting. A link that takes longer is given up, and is made again when it is needed.
constexpr int kConnectingShare = 8;

// One call of update, over all its rounds.
struct EngineRank::Update {
  const pb::Call& request;
  RankCall& call;
  Gpu* gpu;
  bool own_load;
  bool asleep;                    // What it has offloaded is not back yet.
  std::optional<Time> paused_at;  // Set from before_update until after_update.
  bool verified = false;
  pb::Audit audit;  // The last that began.
  UpdateStats stats;
};

EngineRank::EngineRank(const EngineServices& services, uint64_t member, const pb::Join& join,
                       RankMemory& memory, const Spec& spec)
    : node_(services.node),
      member_(member),
      memory_(memory),
      updater_(services, engine_),
      auditor_(node_.account, engine_, services.store.kernels(), join.rank()),
      offloader_(services, member, join, engine_, updater_, spec) {
  generation_.MoveTo(join.device().uuid());
  generation_.Set(!join.offloaded());
  if (!join.offloaded()) Announce();
}

EngineRank::~EngineRank() {
  node_.cache.SetReader(member_, std::nullopt);
  node_.subscriptions.Unfollow(member_);
}

void EngineRank::Announce() {
  // Until it has a plan, a loader is taken to need a host copy. Or the cache would await it in vain.
  const bool via_host_copy = offloader_.has_copy() || (memory_.layout->loads() && updater_.plan_key() == 0);
  node_.cache.SetReader(member_,
                        {{memory_.layout->hash, updater_.plan_key() != 0 ? held_ : 0, via_host_copy}});
}

void EngineRank::Invalidate(RankCall& call) {
  engine_.verifier.Forget();
  call.SetVersion(held_ = 0, false);
  Announce();
}

void EngineRank::Prepare(VersionId version, Duration timeout, Interrupt& interrupt) {
  updater_.Prepare(version, {Clock::now() + timeout / kPreparingShare, interrupt});
}

void EngineRank::Begin(pb::Call& request) {
  scrambled_in_call_ = false;
  if (request.has_layout()) updater_.DropPlan();
  if (request.moved()) engine_.verifier.Forget();
  if (request.has_device() || !request.offloaded()) generation_.MoveTo(request.device().uuid());
  if (request.kind() != pb::Call::UPDATE) return;
  // With no hook, the call itself is the pause.
  if (!request.has_hook()) generation_.Set(false);
  if (!request.offloaded() || !offloader_.has_copy()) Announce();
  // "Nothing has been published" is no answer for an engine whose memory is gone.
  if (request.offloaded() && request.version() == 0 && !offloader_.HoldOwnLoad()) request.set_version(1);
}

absl::StatusOr<pb::Report> EngineRank::Run(const pb::Call& request, RankCall& call, Gpu* gpu) {
  if (request.kind() != pb::Call::UPDATE) return RunAlone(request, call);
  Update update{request, call, gpu, request.own_load(), request.offloaded()};
  update.stats.waking = request.offloaded();
  absl::StatusOr<pb::Report> report = RunUpdate(update);
  const std::optional<std::string>& refusal = update.stats.fetch.refusal;
  if (!refusal || !absl::IsDeadlineExceeded(report.status()) ||
      absl::StrContains(report.status().message(), coordinator::kShortOfMemory))
    return report;
  return Timeout(report.status().message(), coordinator::kShortOfMemory,
                 Clipped(*refusal, coordinator::kMaxCause));
}

std::optional<pb::CheckReport> EngineRank::End(const pb::Call& request, const absl::Status& result,
                                               RankCall& call) {
  if (request.kind() == pb::Call::UPDATE) auditor_.EndUpdate(result.ok() && in_round_);
  // Nothing says that an engine stays paused after an update has failed, so only an offload counts.
  const bool woke = request.kind() == pb::Call::UPDATE && result.ok();
  const bool slept = request.kind() == pb::Call::OFFLOAD && result.ok();
  generation_.Set(woke || !(slept || request.offloaded()));
  updater_.DropPrepared();
  if (std::exchange(in_round_, false) && !result.ok()) Invalidate(call);
  std::optional<pb::CheckReport> check = std::exchange(auditor_.report(), std::nullopt);
  if (check && absl::IsDataLoss(result)) check->set_result("failed");
  return check;
}

absl::StatusOr<pb::Report> EngineRank::RunUpdate(Update& update) {
  std::optional<Time> deadline;
  engine_.verifier.Age();
  while (true) {
    ASSIGN_OR_RETURN(const pb::Directive directive, update.call.NextDirective());
    update.call.stopwatch.Lap("wait");
    if (directive.has_outcome()) return Conclude(directive.outcome(), update);
    if (directive.has_prove()) {
      RETURN_IF_ERROR(Prove(update));
      continue;
    }
    // Each audit has a timeout of its own.
    if (directive.round().has_audit() && !auditor_.auditing()) deadline.reset();
    Wait wait = update.call.NewWait();
    deadline = wait.deadline = deadline.value_or(wait.deadline);
    in_round_ = true;
    RETURN_IF_ERROR(directive.has_round() ? RunRound(directive.round(), update, wait) : Finish(update, wait));
  }
}

absl::Status EngineRank::RunRound(const pb::Round& directive, Update& update, const Wait& wait) {
  RankCall& call = update.call;
  const pb::Round::Mode mode = directive.mode();
  update.verified = directive.verify();
  // With no hook the engine stands still already, so it is sooner done if decoding and writing overlap.
  if (mode == pb::Round::WRITE && !update.paused_at && update.request.has_hook() && !directive.has_plan()) {
    Prepare({directive.version(), directive.incarnation()},
            std::min(call.spec().timeout, wait.deadline - Clock::now()), wait.interrupt);
    call.stopwatch.Lap("prepare");
  }
  if (directive.has_plan() && !update.paused_at) Connect(directive.plan(), update, wait);
  // Before anything can fail, and on every rank alike, because a hook may be a collective.
  if (mode != pb::Round::CHECK && !update.paused_at) RETURN_IF_ERROR(Pause(update, wait));
  if (directive.has_plan()) RETURN_IF_ERROR(Replan(directive, wait));
  if (update.request.offloaded() && (mode == pb::Round::PREPARE || directive.has_plan()))
    RETURN_IF_ERROR(offloader_.Confirm(wait));
  pb::Done done;
  if (mode == pb::Round::PREPARE) {
    if (update.request.fresh()) {
      ASSIGN_OR_RETURN(pb::Ack sampled,
                       memory_.pump->RunHook(window::HookOf(&pb::Hook::mutable_sample), wait));
      done.mutable_samples()->Swap(sampled.mutable_samples());
    }
    call.SendDone(std::move(done));
    return absl::OkStatus();
  }
  if (std::exchange(has_adapter_, !directive.adapter().empty()) || has_adapter_) {
    pb::Hook hook;
    hook.mutable_adopt()->set_adapter(directive.adapter());
    hook.mutable_adopt()->mutable_exclude()->Add(call.spec().exclude.begin(), call.spec().exclude.end());
    RETURN_IF_ERROR(memory_.RunHook(std::move(hook), wait));
  }
  update.stats.host_copy = offloader_.Claim(call.spec(), directive.version(), update.stats.waking);
  if (!update.stats.waking) Announce();
  Round round{directive, held_, nullptr, wait, update.stats, call.stopwatch};
  if (directive.has_audit()) RETURN_IF_ERROR(BeginAudit(round, update));
  round.rescue = auditor_.rescue();
  pb::Applied& applied = *done.mutable_applied();
  ASSIGN_OR_RETURN(applied, updater_.Run(round));
  if (applied.shortfall_case() == pb::Applied::SHORTFALL_NOT_SET && update.stats.host_copy.ok())
    RETURN_IF_ERROR(offloader_.FillHostCopy(directive.version(), wait, update.stats.host_copy));
  if (update.stats.first_repaired) applied.set_repaired(*update.stats.first_repaired);
  call.SendDone(std::move(done));
  return absl::OkStatus();
}

absl::Status EngineRank::Prove(Update& update) {
  const absl::StatusOr<bool> matches = MatchesDigest(memory_, update.request.digest(), update.call.NewWait());
  if (!matches.value_or(false)) Invalidate(update.call);
  RETURN_IF_ERROR(matches.status());
  update.call.stopwatch.Lap("survey");
  pb::Done done;
  if (!*matches) done.mutable_applied()->mutable_dirty();
  update.call.SendDone(std::move(done));
  return absl::OkStatus();
}

void EngineRank::Connect(const pb::EnginePlan& plan, Update& update, const Wait& wait) {
  std::vector<std::string> sources;
  for (const pb::EnginePlan::Part& part : plan.parts()) {
    if (part.source() != node_.peers.self()) sources.push_back(part.source());
  }
  if (update.gpu == nullptr || sources.empty()) return;
  const Time deadline = std::min(wait.deadline, Clock::now() + update.call.spec().timeout / kConnectingShare);
  node_.peers.Connect(memory_.layout->hash, sources, *update.gpu, {deadline, wait.interrupt});
  update.call.stopwatch.Lap("connect");
}

absl::Status EngineRank::Pause(Update& update, const Wait& wait) {
  RankCall& call = update.call;
  update.paused_at = Clock::now();
  call.SetVersion(held_, false);
  RETURN_IF_ERROR(RunHook(window::HookOf(&pb::Hook::mutable_before_update), wait));
  generation_.Set(false);
  call.stopwatch.Lap("before_update");
  if (std::exchange(update.asleep, false)) {
    ASSIGN_OR_RETURN(const bool own_load, offloader_.Wake(call.spec(), wait));
    update.own_load &= own_load;
    call.stopwatch.Lap("wake");
  }
  const bool spare = update.request.spare() && !update.request.offloaded();
  ASSIGN_OR_RETURN(const bool healed, auditor_.BeforeWrite(spare, {call.spec(), wait}));
  update.own_load |= healed;
  return absl::OkStatus();
}

absl::Status EngineRank::Resume(const Update& update, const Wait& wait) {
  // The engine may start anywhere inside the hook.
  if (update.request.has_hook()) generation_.Set(true);
  return RunHook(window::HookOf(&pb::Hook::mutable_after_update), wait);
}

absl::Status EngineRank::Replan(const pb::Round& round, const Wait& wait) {
  tiers_ = round.plan().tiers();
  if (memory_.layout->loads()) {
    ASSIGN_OR_RETURN(const Layout loaded, plan::ParseLayout(round.plan().loaded()));
    updater_.DropPlan();
    Layout own = *memory_.layout;
    own.shards.resize(memory_.own_shards());
    memory_.layout = std::make_shared<Layout>(plan::Concatenate(own, loaded));
    memory_.loaded = loaded.shards.size();
    memory_.loading = round.plan().loading();
    pb::Hook hook;
    hook.mutable_allocate()->set_batched(memory_.loads_in_batches());
    *hook.mutable_allocate()->mutable_layout() = round.plan().loaded();
    RETURN_IF_ERROR(RunHook(std::move(hook), wait));
  }
  return updater_.Replan(round.plan(), round.plan_key());
}

absl::Status EngineRank::BeginAudit(const Round& round, Update& update) {
  pb::Audit& audit = update.audit = round.directive.audit();
  const bool own_load = audit.kind() == pb::Audit::STARTUP && update.own_load;
  // Frozen weights that are about to be overwritten may have been loaded rightly, and registered wrongly.
  if (own_load && audit.adapter_only() && !auditor_.auditing()) {
    ASSIGN_OR_RETURN(const bool lacks, updater_.LacksFrozen(round));
    audit.set_adapter_only(!lacks);
  }
  scrambled_in_call_ = true;
  RETURN_IF_ERROR(auditor_.Begin(audit, own_load, {update.call.spec(), round.wait}));
  update.call.stopwatch.Lap("reset");
  return absl::OkStatus();
}

absl::Status EngineRank::Finish(Update& update, const Wait& wait) {
  RankCall& call = update.call;
  const Time paused_at = std::exchange(update.paused_at, std::nullopt).value_or(Clock::now());
  RETURN_IF_ERROR(Resume(update, wait));
  call.stopwatch.Lap("after_update");
  call.pauses.push_back(Clock::now() - paused_at);
  pb::Done done;
  if (auditor_.auditing()) {
    pb::Finding& finding = *done.mutable_finding();
    ASSIGN_OR_RETURN(finding, auditor_.Conclude({call.spec(), wait}));
    const bool lost_own_load =
        update.audit.kind() == pb::Audit::STARTUP && update.request.fresh() && !update.own_load;
    if (finding.kind() == pb::Finding::MATCHED && lost_own_load) {
      finding.set_kind(update.audit.untrained() ? pb::Finding::FAILED : pb::Finding::DIFFERED);
      finding.set_message(
          absl::StrCat(memory_.name, " had lost its own load to an update or an offload that was cut short.",
                       update.audit.untrained() ? " Restart the engine." : ""));
    } else if (finding.kind() == pb::Finding::MATCHED) {
      finding.set_message(RescueNote(update.stats));
    }
    call.stopwatch.Lap("compare");
  }
  call.SendDone(std::move(done));
  return absl::OkStatus();
}

absl::StatusOr<pb::Report> EngineRank::Conclude(const pb::Outcome& outcome, Update& update) {
  RankCall& call = update.call;
  if (outcome.kind() == pb::Outcome::WAKE) {  // There is no version, so it wakes to its own load.
    const Wait wait = call.NewWait();
    RETURN_IF_ERROR(Pause(update, wait));
    if (update.request.offloaded()) RETURN_IF_ERROR(offloader_.Confirm(wait));
    RETURN_IF_ERROR(Resume(update, wait));
  }
  offloader_.OnUpdated();
  const uint64_t version = outcome.version();
  const bool proved = outcome.kind() == pb::Outcome::PROVED;
  const bool reached = version != 0 && !proved;
  if (reached) {
    const uint64_t before = std::exchange(followed_, version);
    if (before != 0 && before != version) {
      update.stats.silent_relay = node_.subscriptions.SilentRelay(before);
      update.stats.fetch.Merge({.fallback = node_.subscriptions.Fallback(before)});
    }
    node_.subscriptions.Follow(member_, updater_.table().interest(), version);
  }
  call.SetVersion(held_ = version, version != 0);
  Announce();
  if (auto& check = auditor_.report()) check->set_result(outcome.audit());

  pb::Report report = UpdateReport(outcome, update.stats, call);
  const char* const verified = !update.verified ? "no" : memory_.loaded > 0 ? "loader-input" : "memory";
  report.set_verified(!proved ? verified : update.request.digest().loaded() ? "no" : "memory");
  if (reached && call.spec().lora == Spec::Lora::kAdapter && memory_.loaded > 0 && memory_.own_shards() == 0)
    call.Explain(pb::Reason::NOTE,
                 "The engine's frozen base was not checked against the trainer's, as the target is empty.");
  if (version != 0) *report.mutable_digest() = reached ? updater_.Digest(outcome) : update.request.digest();
  report.set_elements(updater_.table().elements());
  *report.mutable_tiers() = tiers_;
  return report;
}

absl::Status EngineRank::RunHook(pb::Hook hook, const Wait& wait) {
  ASSIGN_OR_RETURN(const pb::Ack ack, memory_.pump->RunHook(std::move(hook), wait));
  ack.moved() ? engine_.verifier.Forget() : engine_.verifier.Age();
  return absl::OkStatus();
}

absl::StatusOr<pb::Report> EngineRank::RunAlone(const pb::Call& request, RankCall& call) {
  const pb::Call::Kind kind = request.kind();
  ASSIGN_OR_RETURN(const pb::Directive newest, call.NextDirective());
  const Wait wait = call.NewWait();
  // A copy of scrambled memory would take the place of the last good one.
  const bool copies = kind == pb::Call::SNAPSHOT || kind == pb::Call::RESET;
  if (request.spare() && (kind == pb::Call::OFFLOAD || (copies && auditor_.rescue() == nullptr)))
    return SpecError(memory_.name, " has been reset, and is not whole again. Call update() first.");
  if (kind != pb::Call::OFFLOAD) {
    RETURN_IF_ERROR(auditor_.Run(kind, {call.spec(), wait}, [&] {
      RETURN_IF_ERROR(call.Withdraw(kind, 0));
      Invalidate(call);
      return absl::OkStatus();
    }));
    return pb::Report();
  }
  ASSIGN_OR_RETURN(const Offloader::Secured secured,
                   offloader_.Offload(held_, newest.outcome(), request.own_load(), call, wait));
  RETURN_IF_ERROR(call.Withdraw(kind, secured.version));
  // Its host copy goes on reading for it.
  secured.version != 0 ? Announce() : node_.cache.SetReader(member_, std::nullopt);
  held_ = 0;
  engine_.verifier.Forget();
  node_.subscriptions.Unfollow(member_);
  offloader_.Sleep(secured.version != 0);
  return secured.report;
}

}  // namespace weightsync::update
