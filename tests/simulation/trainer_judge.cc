#include "tests/simulation/trainer_judge.h"

#include "tests/simulation/trace.h"

namespace weightsync::simulation {

// Far more than the messages of a publish take, and far less than a timeout.
constexpr Duration kPrompt = kTimeout / 4;

void TrainerJudge::Train(int64_t step) {
  trainer_.Train(calls_.observed().training.At(step), Training::AdapterConfigAt(step));
}

void TrainerJudge::Publish(int64_t step) {
  const Time start = Now();
  const bool first = calls_.observed().commits.empty();
  pb::Call call = CallOf(pb::Call::PUBLISH);
  call.set_step(step);
  const absl::StatusOr<pb::Report> report = calls_.Call(call);
  if (calls_.observed().only_engine_faults && !first && !calls_.client().ended()) {
    const Duration took = Now() - start;
    Require(calls_.FaultsAreIsolated() ? report.ok() && took < kPrompt : took < kTimeout + kPrompt,
            "a fault of an engine has held the trainer up.");
  }
  if (!report.ok()) return;
  Require(report->version() > calls_.version(), "version ", report->version(), " was published after ",
          calls_.version(), ".");
  Require(report->step() == step, "step ", step, " was published as ", report->step(), ".");
  calls_.Accept(*report, start);
}

void TrainerJudge::Wait() { calls_.Call(CallOf(pb::Call::WAIT, calls_.version())).IgnoreError(); }

void TrainerJudge::Serve(Duration duration) {
  calls_.Call(CallOf(pb::Call::SERVE), Now() + duration).IgnoreError();
}

}  // namespace weightsync::simulation
