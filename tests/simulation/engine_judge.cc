#include "tests/simulation/engine_judge.h"

#include "absl/strings/match.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {

void EngineJudge::Update(uint64_t min_version, const bool& faulted) {
  const Time start = Now();
  const Before before{engine_.weights(), calls_.version(), observed_.commits.size(), engine_.offloaded(),
                      engine_.torn()};
  const absl::StatusOr<pb::Report> report = calls_.Call(CallOf(pb::Call::UPDATE, min_version));
  const EngineDouble::Activity& activity = engine_.activity();
  CheckLoaderInput();
  if (!report.ok()) {
    const bool ended = calls_.client().ended();
    Require(!calls_.FaultsAreIsolated() || faulted || min_version != 0 || before.commits == 0 || ended,
            "a fault of another replica has failed an update: ", report.status().message());
    Reach(kTornUpdate, activity.changed() && !ended);
    if (activity.changed()) intact_.reset();
    return;
  }
  const uint64_t version = report->version();
  Require(!activity.paused, "update returned before after_update had run.");
  // An update that fails in an audit does restore its snapshot after after_update.
  Require(!activity.written_unpaused, "update returned, and had written outside the engine's hooks.");
  Require(version >= min_version, "update returned version ", version, " for a min_version of ", min_version,
          ".");
  Require(version >= before.version, "update went from version ", before.version, " back to ", version, ".");
  if (version == 0) {
    Require((!before.torn || before.offloaded) &&
                (!intact_ || engine_.sharding().Equal(engine_.weights(), *intact_)),
            "update reported no version for an engine that is not whole.");
    return;
  }
  calls_.Accept(*report, start);
  CheckWeights(*report);
  CheckProof(*report);
  CheckNothingNeedlessWasSent(*report, before, faulted);
  NoteCoverage(*report, before);
  intact_ = engine_.weights();
  connections_ = calls_.client().connections();
}

// A loader may keep what it is given, so that must be right even if the update then fails.
void EngineJudge::CheckLoaderInput() const {
  for (const LoaderDouble::Input& input : engine_.activity().loaded) {
    const auto has_it = [&](const auto& commit) {
      return observed_.training.At(commit.second.record.step())[input.tensor] == input.values;
    };
    const char* const name = kTensorNames[input.tensor];
    Require(std::ranges::any_of(observed_.commits, has_it), "the loader was given a ", name,
            " that no version has.");
    // All of a replica's loaders get what any of them fills, and a restart can mix the ranks of two jobs.
    const bool in_place =
        (engine_.target() == Target::kPartial && !observed_.loader_fills.contains(replica_)) ||
        observed_.lora();
    Require(!in_place || input.tensor != kFrozenTensor, "the loader was given ", name,
            ", which is not for it.");
  }
}

void EngineJudge::CheckWeights(const pb::Report& report) const {
  const Weights& right = observed_.training.At(report.step());
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    if (tensor == kFrozenTensor && frozen_unchecked()) continue;
    Require(engine_.sharding().Equal(engine_.weights()[tensor], right[tensor]), "update reported version ",
            report.version(), ", and the engine holds another ", kTensorNames[tensor], ".");
  }
  Require(engine_.adapter_config() == (observed_.lora() ? Training::AdapterConfigAt(report.step()) : ""),
          "update reported version ", report.version(), ", and the engine has the adapter configuration '",
          engine_.adapter_config(), "'.");
}

void EngineJudge::CheckProof(const pb::Report& report) const {
  const bool loaded = !engine_.activity().loaded.empty();
  if (engine_.target() == Target::kInPlace) {
    Require(report.verified() == "memory" || observed_.spec.verify_every != 1,
            "the update was not verified.");
    return;
  }
  Require(report.verified() != "memory", "the report claims to have verified the memory behind a loader.");
  Require(report.verified() == "loader-input" || observed_.spec.verify_every != 1 || !loaded,
          "the loader's input was not verified.");
  Require(!frozen_unchecked() || !loaded || absl::StrContains(report.reason(), "was not checked against"),
          "the report does not say that the frozen weights were not checked.");
}

void EngineJudge::CheckNothingNeedlessWasSent(const pb::Report& report, const Before& before,
                                              bool faulted) const {
  // An audit scrambles the engine. An offloaded engine's memory counts as gone, even if a wake that failed
  // has filled it.
  if (report.has_check() || before.offloaded) return;
  const EngineDouble::Activity& activity = engine_.activity();
  const Sharding& sharding = engine_.sharding();
  const bool same_version = report.version() == before.version;
  // If a version came during the call, a round may have written part of an earlier one.
  const bool one_version = same_version || before.commits == observed_.commits.size();
  // fullEvery sends even what is held, apart from frozen weights.
  const bool may_resend = !same_version && (observed_.spec.full_every != 0 || observed_.spec_changed);

  if (one_version && !may_resend && sharding.Equal(engine_.weights(), before.weights)) {
    Require(activity.total_writes() == 0, "an engine that held the weights of version ", report.version(),
            " was written.");
    Reach(kNothingSent,
          before.version != 0 && !activity.changed() && connections_ != calls_.client().connections());
  }
  // After a torn audit, the agent first restores its snapshot of the whole engine.
  if (observed_.lora() && one_version && !before.torn &&
      sharding.Equal(engine_.weights()[kFrozenTensor], before.weights[kFrozenTensor])) {
    Require(activity.writes[kFrozenTensor] == 0, "the frozen weights were sent to an engine that held them.");
    Reach(kAdapterAlone, activity.changed() && !frozen_unchecked());
  }
  Require(activity.loaded.empty() || !same_version || before.torn || faulted || !observed_.only_engine_faults,
          "an engine that held version ", report.version(), " was loaded again.");
}

void EngineJudge::NoteCoverage(const pb::Report& report, const Before& before) const {
  const EngineDouble::Activity& activity = engine_.activity();
  Reach(kSeveralDeltas,
        std::ranges::any_of(activity.patches, [](const auto& box) { return box.second > 1; }));
  Reach(kRepair, report.repaired() > 0);
  Reach(kAudit, report.has_check());
  Reach(kWoken, before.offloaded);
  Reach(kDamagedFrame, absl::StrContains(report.reason(), "came damaged"));
  Reach(kNoRoomToShare, absl::StrContains(report.reason(), "could not keep its pieces"));
  Reach(kRelayBypassed, absl::StrContains(report.reason(), "was passed over"));

  const Target target = engine_.target();
  const bool lora = observed_.lora();
  if (lora && !before.offloaded &&
      !engine_.sharding().Equal(engine_.weights()[kFrozenTensor], before.weights[kFrozenTensor])) {
    Reach(kFrozenSent, before.version == 0);
    Reach(kFrozenChanged, before.version != 0 && !before.torn && intact_.has_value());
  }
  if (activity.loaded.empty()) return;
  const bool in_batches = !lora && target != Target::kPartial;
  Reach(kLoadedWholly, in_batches && target == Target::kEmpty);
  Reach(kLoadedPartly, !lora && target == Target::kPartial);
  // A delta needs something to apply to, and the engine's own memory cannot be read.
  Reach(kLoadedFromHostCopy, in_batches && report.mode() == "delta");
  Reach(kLoadedWithoutHostCopy, in_batches && observed_.host_copy_forbidden && !observed_.spec_changed);
  Reach(kLoaderWoken, target == Target::kLoaderFills && before.offloaded);
  Reach(kLoaderAudited, target == Target::kLoaderFills && report.has_check());
  Reach(kAdapterLoaded, lora && target == Target::kPartial);
  Reach(kAdapterLoadedUnchecked, frozen_unchecked());
}

void EngineJudge::Offload() {
  if (engine_.offloaded()) return;
  const Weights before = engine_.weights();
  const bool offloaded = calls_.Call(CallOf(pb::Call::OFFLOAD)).ok();
  Require(engine_.sharding().Equal(engine_.weights(), before), "an offload changed the engine.");
  if (!offloaded) return;
  // The engine must save by itself what is neither in its target nor in a version that it has loaded.
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    const bool reloaded = calls_.version() != 0 && !(tensor == kFrozenTensor && frozen_unchecked());
    if (tensor < engine_.target_tensors() || reloaded) Scramble(engine_.weights()[tensor], Dice());
  }
  // With keepBase: Never, the node does not save the engine's own load.
  if (observed_.host_copy_forbidden) intact_.reset();
}

void EngineJudge::Damage() {
  // Only an audit would see damage behind a loader.
  if (engine_.target() == Target::kEmpty || engine_.target() == Target::kLoaderFills) return;
  const Box box = engine_.sharding().box();
  Tensor& tensor = engine_.weights()[Dice().Below(engine_.target_tensors())];
  const int64_t row = box.offset[0] + Dice().Below(box.extent[0]);
  tensor[row * kColumns + box.offset[1] + Dice().Below(box.extent[1])] ^= 0x100;
  intact_.reset();
  Note("has an element damaged");
}

}  // namespace weightsync::simulation
