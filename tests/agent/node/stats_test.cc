#include "agent/node/stats.h"

#include "tests/agent/model.h"

namespace weightsync::node {
namespace {

class RankCallDouble final : public RankCall {
 public:
  RankCallDouble() : RankCall(std::make_shared<Spec>()) {}

  Wait NewWait() override { return LongWait(); }
  absl::StatusOr<pb::Directive> NextDirective() override { return absl::CancelledError(); }
  void SendDone(pb::Done) override {}
  absl::Status Withdraw(pb::Call::Kind, uint64_t) override { return absl::CancelledError(); }
  void SetVersion(uint64_t, bool) override {}
};

// The value of the series, or -1 if there is none.
double ValueOf(const Stats& stats, const std::string& series) {
  Scrape scrape;
  stats.Collect({}, scrape);
  const std::string text = scrape.Text();
  const std::string start = "\nweightsync_" + series + " ";
  const size_t found = text.find(start);
  return found == std::string::npos ? -1 : std::stod(text.substr(found + start.size()));
}

TEST(Stats, MetersABatchByModeAndTransport) {
  Stats stats;
  pb::PieceBatch batch;
  batch.set_transport(pb::NCCL);
  batch.add_deliveries()->mutable_on_device()->set_bytes(100);
  batch.add_deliveries()->add_sizes(5);
  batch.mutable_deliveries(1)->set_delta(true);
  stats.Meter("sent", batch);
  EXPECT_EQ(ValueOf(stats, R"(transfer_bytes_total{direction="sent",mode="full",transport="nccl"})"), 100);
  EXPECT_EQ(ValueOf(stats, R"(transfer_bytes_total{direction="sent",mode="delta",transport="nccl"})"), 5);
  EXPECT_EQ(ValueOf(stats, R"(transfer_bytes_total{direction="sent",mode="full",transport="host"})"), 0);
}

TEST(Stats, CountsAFallbackOnceForACallAndADataLossAsAFailedCheck) {
  Stats stats;
  pb::Call request;
  request.set_kind(pb::Call::UPDATE);
  RankCallDouble call;
  for (int i = 0; i < 2; ++i) call.Explain(pb::Reason::BUDGET, "No room.");
  pb::Report report;
  report.set_mode("full");
  stats.CountCall(request, call, report);
  stats.CountCall(request, call, CheckError("damaged."));
  stats.CountChecks(request, CheckError("damaged."), std::nullopt);
  EXPECT_EQ(ValueOf(stats, R"(fallbacks_total{reason="budget"})"), 1);
  EXPECT_EQ(ValueOf(stats, R"(fallbacks_total{reason="no_base"})"), 0);
  EXPECT_EQ(ValueOf(stats, R"(calls_total{call="update",result="full"})"), 1);
  EXPECT_EQ(ValueOf(stats, R"(calls_total{call="update",result="failed"})"), 1);
  EXPECT_EQ(ValueOf(stats, R"(checks_total{kind="verify",result="failed"})"), 1);
}

}  // namespace
}  // namespace weightsync::node
