#include "agent/node/stats.h"

#include "absl/strings/ascii.h"
#include "common/endpoint.h"
#include "common/text.h"

namespace weightsync::node {

void CollectReplicaVersion(const std::string& sync, const ReplicaVersion& held, Scrape& scrape) {
  const Labels labels = {{"sync", sync}, {"group", held.group}, {"replica", held.replica}};
  scrape.Add(metric::kReplicaVersion, labels, static_cast<double>(held.version));
  scrape.Add(metric::kReplicaReady, labels, held.ready ? 1 : 0);
}

void CollectRoster(const std::string& sync, const pb::Roster& roster, int64_t unix_micros, Scrape& scrape) {
  constexpr double kMicro = 1e-6;
  const auto seconds_since = [&](int64_t micros) {
    return micros == 0 ? 0 : std::max(0.0, static_cast<double>(unix_micros - micros) * kMicro);
  };
  scrape.Add(metric::kPublishPending, {{"sync", sync}}, seconds_since(roster.publishing_since_micros()));
  scrape.Add(metric::kTrainerRanks, {{"sync", sync}}, roster.trainer().ranks());
  for (const pb::GroupState& group : roster.groups()) {
    const Labels labels = {{"sync", sync}, {"group", group.name()}};
    scrape.Add(metric::kReplicas, labels, static_cast<double>(group.joined()));
    scrape.Add(metric::kMinReplicas, labels, static_cast<double>(group.min_replicas()));
  }
  for (const pb::Departure& gone : roster.departures()) {
    if (!gone.lost() || gone.name().empty()) continue;
    scrape.Add(metric::kReplicaState,
               {{"sync", sync}, {"group", gone.group()}, {"replica", gone.name()}, {"state", "lost"}}, 1);
  }
  const pb::LastUpdate& newest = roster.last_update();
  if (roster.has_last_update())
    scrape.Add(metric::kVersionTime, {{"sync", sync}}, static_cast<double>(newest.unix_micros()) * kMicro);
  for (const pb::ReplicaState& replica : roster.replicas()) {
    Labels labels = {{"sync", sync}, {"group", replica.group()}, {"replica", replica.name()}};
    const bool asleep = replica.activity() == pb::ReplicaState::OFFLOADED;
    const uint64_t lag = asleep ? 0 : newest.version() - std::min(newest.version(), replica.version());
    scrape.Add(metric::kLagVersions, labels, static_cast<double>(lag));
    scrape.Add(metric::kLagSeconds, labels, seconds_since(replica.behind_since_micros()));
    scrape.Add(metric::kCheckFailed, labels, replica.check_failed() ? 1 : 0);
    const pb::RankGroupState& ranks = replica.rank_group();
    std::vector<std::string> nodes;
    std::ranges::transform(ranks.nodes(), std::back_inserter(nodes), NodeOf);
    labels.emplace_back("nodes", Listed(nodes));
    labels.emplace_back("pods", Listed({ranks.pod_names().begin(), ranks.pod_names().end()}));
    labels.emplace_back("state", absl::AsciiStrToLower(pb::ReplicaState::Activity_Name(replica.activity())));
    scrape.Add(metric::kReplicaState, labels, 1);
  }
}

void CollectCgroup(const memory::Cgroup& cgroup, Scrape& scrape) {
  const std::optional<memory::CgroupMemory> memory = cgroup.Read();
  if (!memory) return;
  if (memory->limit) scrape.Add(metric::kCgroupLimit, {}, static_cast<double>(*memory->limit));
  scrape.Add(metric::kCgroupUsed, {}, static_cast<double>(memory->used));
  scrape.Add(metric::kOomKills, {}, static_cast<double>(memory->oom_kills));
}

// A counter that first appears above zero has no rate, so those that alerts need start at zero.
Stats::Stats() {
  for (const char* direction : {"sent", "received"}) {
    for (const pb::Transport transport : {pb::HOST, pb::NCCL, pb::RDMA}) {
      for (bool delta : {false, true}) CountTransfer(direction, delta, transport, 0);
    }
  }
  for (int code = pb::Reason::NOTE + 1; code <= pb::Reason::Code_MAX; ++code)
    Count(metric::kFallbacks, {{"reason", absl::AsciiStrToLower(pb::Reason::Code_Name(code))}}, 0);
  for (const Metric* metric : {&metric::kRepairs, &metric::kCompared, &metric::kChanged})
    Count(*metric, {}, 0);
  for (const Metric* metric : {&metric::kTrainerStall, &metric::kEnginePause}) Observe(*metric, std::nullopt);
  for (const char* call : {"publish", "update"}) {
    Count(metric::kCalls, {{"call", call}, {"result", "failed"}}, 0);
    for (const char* mode : {"delta", "full"}) Count(metric::kWireBytes, {{"call", call}, {"mode", mode}}, 0);
  }
  for (const char* kind : {"verify", "audit", "compare", "finite"})
    Count(metric::kChecks, {{"kind", kind}, {"result", "failed"}}, 0);
}

void Stats::CountTransfer(const char* direction, bool delta, pb::Transport transport, double bytes) {
  Count(metric::kTransferBytes,
        {{"direction", direction},
         {"mode", delta ? "delta" : "full"},
         {"transport", absl::AsciiStrToLower(pb::Transport_Name(transport))}},
        bytes);
}

void Stats::Meter(const char* direction, const pb::PieceBatch& batch) {
  double bytes[2] = {};
  for (const pb::Delivery& delivery : batch.deliveries()) {
    double& sum = bytes[delivery.delta() ? 1 : 0];
    sum += static_cast<double>(delivery.on_device().bytes() + transport::FrameBytes(delivery));
  }
  for (int delta : {0, 1}) {
    if (bytes[delta] > 0) CountTransfer(direction, delta == 1, batch.transport(), bytes[delta]);
  }
}

void Stats::CountFallback(pb::Reason::Code code) {
  Count(metric::kFallbacks, {{"reason", absl::AsciiStrToLower(pb::Reason::Code_Name(code))}});
}

void Stats::CountCall(const pb::Call& request, const RankCall& call,
                      const absl::StatusOr<pb::Report>& report) {
  const pb::Call::Kind kind = request.kind();
  if (kind != pb::Call::PUBLISH && kind != pb::Call::UPDATE && kind != pb::Call::OFFLOAD) return;
  const std::string name = absl::AsciiStrToLower(pb::Call::Kind_Name(kind));
  Count(metric::kCalls, {{"call", name}, {"result", report.ok() ? report->mode() : "failed"}});
  for (const Duration pause : call.pauses) Observe(metric::kEnginePause, Seconds(pause));
  if (!report.ok()) return;
  for (const pb::Reason::Code code : call.fallbacks) CountFallback(code);
  Count(metric::kRepairs, {}, static_cast<double>(report->repaired()));
  Count(metric::kCompared, {}, static_cast<double>(call.compared));
  Count(metric::kChanged, {}, static_cast<double>(report->changed()));
  if (report->wire_bytes() > 0 && kind != pb::Call::OFFLOAD) {
    Count(metric::kWireBytes, {{"call", name}, {"mode", report->mode() == "full" ? "full" : "delta"}},
          static_cast<double>(report->wire_bytes()));
  }
  for (const auto& [stage, seconds] : report->seconds())
    Count(metric::kStageSeconds, {{"call", name}, {"stage", stage}}, seconds);
}

void Stats::CountChecks(const pb::Call& request, const absl::StatusOr<pb::Report>& report,
                        const std::optional<pb::CheckReport>& check) {
  const auto count = [&](const char* kind, const std::string& result) {
    Count(metric::kChecks, {{"kind", kind}, {"result", result}});
  };
  const bool update = request.kind() == pb::Call::UPDATE;
  if (check && !check->result().empty()) count(update ? "audit" : "compare", check->result());
  if (report.ok() && update && report->verified() != "no") {
    count("verify", report->repaired() > 0 ? "repaired" : "passed");
  } else if (absl::IsDataLoss(report.status()) && !check && (update || request.kind() == pb::Call::PUBLISH)) {
    count(update ? "verify" : "finite", "failed");
  }
}

}  // namespace weightsync::node
