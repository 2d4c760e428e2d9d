// What every back end must do. A new one joins with a line in kBackends.

#include "agent/transport/rdma/rdma.h"
#include "tests/agent/transport/rig.h"

namespace weightsync::transport {
namespace {

using std::chrono::milliseconds, std::chrono::seconds;
using testing::Each, testing::ElementsAre, testing::HasSubstr;

struct BackendCase {
  const char* name;
  pb::Transport transport;
  bool tls = false;
};

constexpr BackendCase kBackends[] = {
    {"Tcp", pb::HOST},
    {"TcpWithTls", pb::HOST, true},
    {"Rdma", pb::RDMA},
    {"Nccl", pb::NCCL},
};

void PrintTo(const BackendCase& each, std::ostream* out) { *out << each.name; }

const bool kFabricChosen = [] {
  setenv("FI_PROVIDER", "tcp", /*replace=*/0);  // NOLINT(concurrency-mt-unsafe)
  PrepareFabricEnvironment();
  return true;
}();

// An emulated machine stretches the timeouts that the tests wait out.
int SlowMachineFactor() {
  const char* const factor = std::getenv("WEIGHTSYNC_TEST_SLOWNESS");  // NOLINT(concurrency-mt-unsafe)
  return factor != nullptr ? std::stoi(factor) : 1;
}

class TransportConformance : public testing::TestWithParam<BackendCase> {
 protected:
  static constexpr int64_t kLarge = 600'000;

  void SetUp() override {
    options_.transport = GetParam().transport;
    if (GetParam().transport == pb::NCCL) {
      SKIP_WITHOUT_DOUBLES();  // One process cannot be two hosts to the real NCCL.
      SKIP_WITHOUT_GPUS(2);
    }
    if (GetParam().tls) options_.network.credentials = authority_.emplace().Issue(kAgentIdentity);
  }

  void StartSender(const TestAgent::Script& script) {
    TestAgent::Options options = options_;
    if (!address_.empty()) options.address = address_;
    address_ = sender_.emplace(options, script).address;
  }
  TestAgent& receiver() {
    TestAgent::Options options = options_;
    options.gpu = 1;
    return receiver_ ? *receiver_ : receiver_.emplace(options, nullptr);
  }
  // Reads from the sender, which must have those pieces, and by the back end that is being tested.
  void ExpectPieces(const std::vector<int64_t>& sizes) {
    PieceChecker got;
    EXPECT_EQ(receiver().Read(address_, std::ref(got)), absl::OkStatus());
    EXPECT_EQ(got.sizes, sizes);
    EXPECT_THAT(got.transports, Each(GetParam().transport));
  }
  // Sends each piece only once the link has let go of the one before, or the query has ended. A back end may
  // finish several moves together, so one that is lost could otherwise take an earlier one with it.
  static TestAgent::Script OneAtATime(std::vector<int64_t> sizes) {
    return [send = Sending(std::move(sizes))](const pb::PieceQuery& query, const Wait& wait,
                                              const BatchHandler& handler) {
      return send(query, wait, [&](pb::PieceBatch&& batch, const Payload& payload) {
        absl::Status sent = handler(std::move(batch), payload);
        while (sent.ok() && payload.host.use_count() > 1 && wait.interrupt.Sleep(milliseconds(1))) continue;
        return sent;
      });
    };
  }
  // Sends large pieces until it is stopped, and says how.
  TestAgent::Script Endless() {
    return [this](const pb::PieceQuery&, const Wait&, const BatchHandler& handler) {
      absl::Status sent;
      while (sent.ok()) sent = SendPiece(sent_++ % 100, kLarge, handler);
      stopped_ = true;
      return sent;
    };
  }

  std::optional<TestAuthority> authority_;
  TestAgent::Options options_;
  std::atomic<int> sent_ = 0;
  std::atomic<bool> stopped_ = false;
  std::string address_;
  std::optional<TestAgent> sender_;
  std::optional<TestAgent> receiver_;
};

TEST_P(TransportConformance, BatchesOfEverySizeArriveWholeAndInOrder) {
  constexpr int64_t kFull = kBufferBytes - delta::kHeaderBytes;
  const std::vector<int64_t> sizes = {
      1, kFull, 2, 4049, kFull + 1, (512 << 10) - delta::kHeaderBytes, 5 << 20, 77, kLarge, 3};
  StartSender(Sending(sizes));
  ExpectPieces(sizes);
}

TEST_P(TransportConformance, ABatchWithNoBytesKeepsItsPlace) {
  StartSender([](const pb::PieceQuery&, const Wait&, const BatchHandler& handler) {
    RETURN_IF_ERROR(SendPiece(0, kLarge, handler));
    pb::PieceBatch closing;
    closing.set_version(7);
    return handler(std::move(closing), {});
  });
  std::vector<uint64_t> versions;
  ASSERT_OK(receiver().Read(address_, [&](pb::PieceBatch&& batch, const Payload&) {
    if (!IsIdle(batch)) versions.push_back(batch.version());
    return absl::OkStatus();
  }));
  EXPECT_THAT(versions, ElementsAre(0, 7));
}

TEST_P(TransportConformance, OneLinkServesQueryAfterQueryEvenOneThatFails) {
  StartSender([this](const pb::PieceQuery& query, const Wait& wait, const BatchHandler& handler) {
    RETURN_IF_ERROR(Sending({kLarge, 5})(query, wait, handler));
    return sent_++ == 1 ? Unavailable("no such version.") : absl::OkStatus();
  });
  ExpectPieces({kLarge, 5});
  PieceChecker got;
  EXPECT_TRUE(Says(receiver().Read(address_, std::ref(got)), "no such version."));
  EXPECT_EQ(got.pieces.size(), 2);
  ExpectPieces({kLarge, 5});
  EXPECT_EQ(sender_->faults.made, 1);
}

TEST_P(TransportConformance, TheSenderRunsAheadOfASlowReaderButNotForEver) {
  StartSender(Endless());
  const absl::Status ended = receiver().Read(address_, [&](pb::PieceBatch&& batch, const Payload&) {
    if (IsIdle(batch)) return absl::OkStatus();
    EXPECT_TRUE(Eventually([&] { return sent_ >= 4; }));
    for (int seen = 0; std::exchange(seen, sent_) != sent_ && sent_ < 1000;)
      std::this_thread::sleep_for(milliseconds(200));
    return Unavailable("enough.");
  });
  EXPECT_TRUE(Says(ended, "enough."));
  EXPECT_LT(sent_, 1000);
  EXPECT_TRUE(Eventually([&] { return stopped_.load(); }));
}

TEST_P(TransportConformance, ABufferThatTheReaderHoldsIsNotReused) {
  StartSender(Sending(std::vector<int64_t>(24, kLarge)));
  std::vector<std::pair<pb::PieceBatch, Payload>> held;
  ASSERT_OK(receiver().Read(address_, [&](pb::PieceBatch&& batch, const Payload& payload) {
    if (!IsIdle(batch) && batch.deliveries(0).piece() % 3 == 0) held.emplace_back(batch, payload);
    return absl::OkStatus();
  }));
  PieceChecker got;
  for (auto& [batch, payload] : held) ASSERT_OK(got(std::move(batch), payload));
  EXPECT_EQ(got.pieces.size(), 8);
}

TEST_P(TransportConformance, OneThreadReadsFromAllItsSourcesAtOnce) {
  std::atomic<int> heard = 0;
  // None goes on until the reader has had a piece from each.
  const auto script = [&](const pb::PieceQuery&, const Wait&, const BatchHandler& handler) {
    RETURN_IF_ERROR(SendPiece(0, kLarge, handler));
    EXPECT_TRUE(Eventually([&] { return heard >= 3; }));
    return SendPiece(1, kLarge, handler);
  };
  std::list<TestAgent> senders;
  std::vector<Reading> readings;
  readings.reserve(3);
  for (int i = 0; i < 3; ++i) {
    readings.push_back({receiver().network->Dial(senders.emplace_back(options_, script).address),
                        receiver().Query(),
                        [&, reader = std::this_thread::get_id()](pb::PieceBatch&& batch, const Payload&) {
                          EXPECT_EQ(std::this_thread::get_id(), reader);
                          heard += batch.deliveries_size();
                          return absl::OkStatus();
                        }});
  }
  ReadAll(readings, receiver().gpu != nullptr ? receiver().gpu->gpu().get() : nullptr, LongWait());
  for (const Reading& reading : readings) EXPECT_EQ(reading.status, absl::OkStatus());
  EXPECT_EQ(heard, 6);
}

TEST_P(TransportConformance, ASenderThatIsDownBeforeATransferFailsItAtOnceAndThenServesTheNext) {
  StartSender(Sending({}));
  sender_.reset();
  PieceChecker got;
  EXPECT_TRUE(Says(receiver().Read(address_, std::ref(got)), "nothing listens there"));
  StartSender(Sending({kLarge}));
  ExpectPieces({kLarge});
}

TEST_P(TransportConformance, ASenderThatDiesDuringATransferFailsItAndThenServesTheNext) {
  StartSender(Endless());
  PieceChecker got;
  const absl::Status ended = receiver().Read(address_, [&](pb::PieceBatch&& batch, const Payload& payload) {
    if (got.pieces.size() == 2) sender_.reset();
    return got(std::move(batch), payload);
  });
  EXPECT_TRUE(absl::IsUnavailable(ended)) << ended;
  StartSender(Sending({kLarge, kLarge}));
  ExpectPieces({kLarge, kLarge});
}

TEST_P(TransportConformance, ASenderThatRestartsAfterATransferServesTheNext) {
  for (const int64_t size : {kLarge, kLarge + 1}) {
    sender_.reset();
    StartSender(Sending({size}));
    ExpectPieces({size});
  }
}

TEST_P(TransportConformance, AReceiverThatDiesDuringATransferFreesTheSenderForAnother) {
  StartSender([this](const pb::PieceQuery& query, const Wait& wait, const BatchHandler& handler) {
    return (stopped_ ? Sending({kLarge}) : Endless())(query, wait, handler);
  });
  PieceChecker got;
  const absl::Status ended = receiver().Read(address_, [&](pb::PieceBatch&& batch, const Payload& payload) {
    return got.pieces.size() == 2 ? Unavailable("it dies.") : got(std::move(batch), payload);
  });
  receiver_.reset();
  EXPECT_TRUE(Says(ended, "it dies."));
  ASSERT_TRUE(Eventually([&] { return stopped_.load(); }));
  ExpectPieces({kLarge});
}

TEST_P(TransportConformance, WhatIsOfferedAfterTheReceiverHasHungUpIsNotCountedAsSent) {
  StartSender([this](const pb::PieceQuery&, const Wait& wait, const BatchHandler& handler) {
    RETURN_IF_ERROR(SendPiece(0, kLarge, handler));
    while (wait.interrupt.Sleep(milliseconds(1))) continue;
    absl::Status late = SendPiece(1, kLarge, handler);
    stopped_ = !late.ok();
    return late;
  });
  const absl::Status ended = receiver().Read(address_, [](pb::PieceBatch&& batch, const Payload&) {
    return IsIdle(batch) ? absl::OkStatus() : Unavailable("it hangs up.");
  });
  EXPECT_TRUE(Says(ended, "it hangs up."));
  ASSERT_TRUE(Eventually([&] { return stopped_.load(); }));
  EXPECT_EQ(sender_->metered, 1);
}

TEST_P(TransportConformance, ALinkThatFallsSilentCostsOneTimeoutAtMostAndTheNextWorks) {
  options_.timeout = seconds(3) * SlowMachineFactor();
  StartSender(OneAtATime({kLarge, kLarge, kLarge}));
  ExpectPieces({kLarge, kLarge, kLarge});
  sender_->faults.moves_before_silence = 1;
  Interrupt never;
  PieceChecker got;
  const Time deadline = Clock::now() + options_.timeout / 2;
  const absl::Status ended = receiver().Read(address_, std::ref(got), {deadline, never});
  EXPECT_THAT(
      std::string(ended.message()),
      HasSubstr(GetParam().transport == pb::HOST ? "within the timeout" : "did not finish a transfer"));
  EXPECT_LT(Clock::now(), deadline + options_.timeout / 2);
  EXPECT_THAT(got.pieces, ElementsAre(0));
  sender_->faults.moves_before_silence = INT_MAX;
  ExpectPieces({kLarge, kLarge, kLarge});
}

TEST_P(TransportConformance, UnderAutoWhatALinkFailsToBringComesByTcp) {
  options_.automatic = true;
  options_.timeout = seconds(3) * SlowMachineFactor();
  StartSender(OneAtATime({kLarge, kLarge, kLarge}));
  ExpectPieces({kLarge, kLarge, kLarge});
  if (GetParam().transport == pb::HOST) return;  // Auto has taken it, and has nothing below it.
  sender_->faults.moves_before_silence = 1;
  for (const pb::Transport first : {GetParam().transport, pb::HOST}) {
    PieceChecker got;
    ASSERT_OK(receiver().Read(address_, std::ref(got)));
    EXPECT_THAT(got.pieces, ElementsAre(0, 1, 2));
    EXPECT_THAT(got.transports, ElementsAre(first, pb::HOST, pb::HOST));
    EXPECT_THAT(got.fallback, HasSubstr(absl::StrCat("in place of ", NameOf(GetParam().transport))));
  }
  EXPECT_EQ(sender_->faults.made, 1) << "it is not tried again so soon";
}

TEST_P(TransportConformance, AMalformedNoteFailsTheLinkAndNoMore) {
  StartSender(Sending({kLarge}));
  receiver().faults.garbles_notes = true;
  PieceChecker got;
  EXPECT_TRUE(absl::IsUnavailable(receiver().Read(address_, std::ref(got))));
  EXPECT_TRUE(got.pieces.empty());
  receiver().faults.garbles_notes = false;
  ExpectPieces({kLarge});
}

TEST_P(TransportConformance, AnotherSyncGetsNoLink) {
  StartSender(Sending({kLarge}));
  options_.sync = "other";
  PieceChecker got;
  EXPECT_TRUE(Says(receiver().Read(address_, std::ref(got)), "it has no such sync."));
  EXPECT_EQ(sender_->faults.made, 0);
}

TEST_P(TransportConformance, AllItsMemoryGoesBackWhenTheSyncEnds) {
  const std::vector<int64_t> sizes(6, kBufferBytes - delta::kHeaderBytes);
  StartSender(Sending(sizes));
  ExpectPieces(sizes);
  EXPECT_GT(receiver().ledger.Held("sync", Tag::kTransport), 0);
  for (TestAgent* agent : {&*sender_, &*receiver_}) {
    agent->EndSync();
    EXPECT_TRUE(Eventually([&] { return agent->ledger.Held("sync") == 0; }));
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, TransportConformance, testing::ValuesIn(kBackends),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace weightsync::transport
