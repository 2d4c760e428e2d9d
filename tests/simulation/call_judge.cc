#include "tests/simulation/call_judge.h"

#include "absl/strings/match.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

// A call may wait to join, for the other ranks, for its round, for an audit and for its last copies.
constexpr Duration kLongestCall = 6 * kTimeout;
// Far more than the messages of a publish take, and far less than a timeout.
constexpr Duration kPrompt = kTimeout / 4;

bool NamesSomeone(absl::string_view message) {
  return std::ranges::any_of(
      std::array{"rank ", "ranks ", "replica ", "group ", "agent at ", "coordinator at "},
      [&](const char* who) { return absl::StrContains(message, who); });
}

pb::Call CallOf(pb::Call::Kind kind, uint64_t version = 0) {
  pb::Call call;
  call.set_kind(kind);
  call.set_version(version);
  return call;
}

}  // namespace

ClientDouble::Result CallJudge::Call(const pb::Call& call, Time stop) {
  const Time start = Now();
  if (tracing) Note("calls ", pb::Call::Kind_Name(call.kind()), " ", call.ShortDebugString());
  ClientDouble::Result result = client_.Call(call, stop);
  const absl::Status& status = result.report.status();
  if (tracing && status.ok()) result.report->clear_seconds();
  if (tracing)
    Note(status.ok() ? "gets " + result.report->ShortDebugString() : "raises " + status.ToString());
  Require(result.frozen || (!result.gave_up && Now() - start <= kLongestCall),
          "a call outlasted its deadline.");
  Require(!absl::IsDeadlineExceeded(status) || NamesSomeone(status.message()),
          "a timeout does not say who was awaited: ", status.message());
  const std::string said = status.ok() ? result.report->reason() : std::string(status.message());
  Reach(kGaveUpOnReplica,
        absl::StrContains(said, " did not take ") || absl::StrContains(said, " did not reach "));
  return result;
}

bool CallJudge::Insulated() const {
  const Spec& spec = chronicle_.spec;
  return !chronicle_.shaken && spec.mode == Spec::Mode::kDelta && spec.detector == Spec::Detector::kSnapshot;
}

void CallJudge::RequireCommitted(const pb::Report& report) const {
  const auto is_it = [&](const auto& commit) {
    return commit.first.first == report.version() && commit.second.record.step() == report.step();
  };
  Require(std::ranges::any_of(chronicle_.commits, is_it), "version ", report.version(), " of step ",
          report.step(), " was reported, and never committed.");
  Require(report.mode() != "full" || chronicle_.spec.mode == Spec::Mode::kFull || chronicle_.respecified ||
              !report.reason().empty(),
          "version ", report.version(), " went whole, and the report gives no reason.");
}

void CallJudge::Publish(int64_t step) {
  const Time start = Now();
  const bool first = chronicle_.commits.empty();
  pb::Call call = CallOf(pb::Call::PUBLISH);
  call.set_step(step);
  const absl::StatusOr<pb::Report> report = Call(call).report;
  if (!chronicle_.shaken && !first && !client_.ended()) {
    Require(Insulated() ? report.ok() && Now() - start < kPrompt : Now() - start < kTimeout + kPrompt,
            "a fault of an engine has held the trainer up.");
  }
  if (!report.ok()) return;
  Require(report->version() > version_, "version ", report->version(), " was published after ", version_,
          ".");
  Require(report->step() == step, "step ", step, " was published as ", report->step(), ".");
  RequireCommitted(*report);
  version_ = report->version();
  version_asked_ = start;
}

void CallJudge::Wait() { Call(CallOf(pb::Call::WAIT, version_)); }

void CallJudge::Serve(Duration duration) { Call(CallOf(pb::Call::SERVE), Now() + duration); }

void CallJudge::Update(uint64_t least, const bool& spared) {
  const Time start = Now();
  const Weights before = client_.weights();
  const bool waking = client_.offloaded();
  const bool torn = client_.torn() && !waking;
  const size_t commits = chronicle_.commits.size();
  const ClientDouble::Result result = Call(CallOf(pb::Call::UPDATE, least));
  if (!result.report.ok()) {
    Require(!Insulated() || !spared || least != 0 || commits == 0 || client_.ended(),
            "a fault of another replica has failed an update: ", result.report.status().message());
    Reach(kTornUpdate, result.writes > 0 && !client_.ended());
    if (result.writes > 0) whole_.reset();
    return;
  }
  const uint64_t version = result.report->version();
  Require(version >= least, "update returned version ", version, " for a min_version of ", least, ".");
  Require(version >= version_, "update went from version ", version_, " back to ", version, ".");
  if (version == 0) {
    Require(!torn && (!whole_ || client_.sharding().Equal(client_.weights(), *whole_)),
            "update reported no version for an engine that is not whole.");
    return;
  }
  CheckUpdate(result);
  // A round that moves on may have written part of an earlier version, and fullEvery sends what is held too.
  const bool sparing = version == version_ || (commits == chronicle_.commits.size() &&
                                               chronicle_.spec.full_every == 0 && !chronicle_.respecified);
  // An offloaded engine's memory counts as gone, even if a wake that failed has filled it.
  if (sparing && !waking && !result.report->has_check() &&
      client_.sharding().Equal(client_.weights(), before)) {
    Require(result.writes == 0, "an engine that held the weights of version ", version, " was written.");
    Reach(kNothingSent, version_ != 0 && connections_ != client_.connections());
  }
  Reach(kWoken, waking);
  whole_ = client_.weights();
  version_ = version;
  version_asked_ = start;
  connections_ = client_.connections();
}

void CallJudge::CheckUpdate(const ClientDouble::Result& result) {
  const pb::Report& report = *result.report;
  const Sharding& sharding = client_.sharding();
  RequireCommitted(report);
  const Weights& right = chronicle_.training.At(report.step());
  Require(sharding.Equal(client_.weights(), right), "update reported version ", report.version(),
          ", and the engine holds other weights.");
  Require(report.verified() == "memory" || chronicle_.spec.verify_every != 1, "the update was not verified.");

  Reach(kSeveralDeltas, result.most_patches > 1);
  Reach(kRepair, report.repaired() > 0);
  Reach(kAudit, report.has_check());
  Reach(kDamagedFrame, absl::StrContains(report.reason(), "came damaged"));
  Reach(kRelayBypassed, absl::StrContains(report.reason(), "was passed over"));
}

void CallJudge::Offload() {
  if (client_.offloaded()) return;
  const Weights before = client_.weights();
  const bool offloaded = Call(CallOf(pb::Call::OFFLOAD)).report.ok();
  Require(client_.sharding().Equal(client_.weights(), before), "an offload changed the engine.");
  if (offloaded) client_.weights().Scramble(Dice());
}

void CallJudge::Damage() {
  const Box box = client_.sharding().box();
  const int tensor = Dice().Below(kTensors);
  const int64_t row = box.offset[0] + Dice().Below(box.extent[0]);
  client_.weights().At(tensor, row, box.offset[1] + Dice().Below(box.extent[1])) ^= 0x100;
  whole_.reset();
  Note("has an element damaged");
}

}  // namespace weightsync::simulation
