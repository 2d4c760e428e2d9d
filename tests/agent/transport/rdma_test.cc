// What is particular to RDMA, at the seam. These tests run on FI_PROVIDER if that is set, and otherwise on
// `tcp`.

#include "agent/transport/rdma/rdma.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <malloc.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <future>
#include <thread>

#include "agent/transport/rdma/backend.h"
#include "rdma.pb.h"

// NOLINTBEGIN(concurrency-mt-unsafe): the environment changes only while no link exists.
namespace weightsync::transport::rdma_test {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;
using testing::HasSubstr;

// An emulated guest is slow.
constexpr Duration kLongestWait = seconds(60);

template <typename Predicate>
bool Soon(Predicate holds) {
  for (const Time deadline = Clock::now() + kLongestWait; Clock::now() < deadline;) {
    if (holds()) return true;
    std::this_thread::sleep_for(milliseconds(1));
  }
  return false;
}

// That many rails, at addresses of their own on a provider that runs on sockets, and otherwise on the first
// device.
rdma::DeviceFinder Rails(int count) {
  return [count](const std::string&) -> absl::StatusOr<std::vector<rdma::Device>> {
    std::vector<rdma::Device> devices;
    for (int i = 1; i <= count; ++i) {
      ASSIGN_OR_RETURN(const std::vector<rdma::Device> found, rdma::FindDevices(absl::StrCat("127.0.0.", i)));
      devices.push_back(found[0]);
    }
    return devices;
  };
}

// One sync on one agent.
struct Node {
  explicit Node(rdma::DeviceFinder find = Rails(1), Spec::Transport transport = Spec::Transport::kRdma) {
    Spec spec;
    spec.transport = transport;
    sync->SetSpec(spec);
    sync->backends.push_back(rdma::CreateBackend(*sync, std::move(find)));
  }

  int64_t endpoint_bytes() const { return Account{ledger, "sync"}.HeldBy("RDMA endpoints"); }

  mutable memory::Ledger ledger{int64_t{1} << 40};
  std::shared_ptr<SyncContext> sync = std::make_shared<SyncContext>(Account{ledger, "sync"}, true);
};

// A double of a session. It passes notes straight to the other end, and unlike a real one aborts nothing.
class FakeOwner final : public LinkOwner {
 public:
  // May change the note. Returns whether to pass it on.
  using Filter = std::function<bool(pb::RdmaNote&)>;
  struct Heard {
    std::string via;
    absl::Status degraded;
    absl::Status failed;
  };

  void Tell(std::string note) override {
    mutex_.Lock();
    const Filter filter = filter_;
    const std::shared_ptr<Link> peer = peer_.lock();
    mutex_.Unlock();
    pb::RdmaNote parsed;
    EXPECT_TRUE(parsed.ParseFromString(note));
    if ((filter == nullptr || filter(parsed)) && peer != nullptr) peer->Hear(parsed.SerializeAsString());
  }
  void Ready(std::string via) override {
    absl::MutexLock lock(&mutex_);
    heard_.via = std::move(via);
  }
  void Degrade(const absl::Status& cause) override {
    absl::MutexLock lock(&mutex_);
    heard_.degraded = cause;
  }
  void Fail(const absl::Status& cause) override {
    absl::MutexLock lock(&mutex_);
    heard_.failed = cause;
  }

  void SetPeer(const std::shared_ptr<Link>& peer) {
    absl::MutexLock lock(&mutex_);
    peer_ = peer;
  }
  void SetFilter(Filter filter) {
    absl::MutexLock lock(&mutex_);
    filter_ = std::move(filter);
  }
  Heard heard() const {
    absl::MutexLock lock(&mutex_);
    return heard_;
  }
  // OK if the link has not failed by kLongestWait.
  absl::Status AwaitFailure() const {
    Soon([&] { return !heard().failed.ok(); });
    return heard().failed;
  }

 private:
  mutable absl::Mutex mutex_;
  std::weak_ptr<Link> peer_;
  Filter filter_;
  Heard heard_;
};

// One move at one end.
struct Transfer {
  bool Holds(uint8_t seed) const {
    for (int64_t i = 0; i < bytes; ++i) {
      if (buffer.get()[i] != Pattern(seed, i)) return false;
    }
    return true;
  }
  void Fill(uint8_t seed) const {
    for (int64_t i = 0; i < bytes; ++i) buffer.get()[i] = Pattern(seed, i);
  }
  static std::byte Pattern(uint8_t seed, int64_t i) { return static_cast<std::byte>(seed + i % 251); }
  bool Finishes() const {
    return Soon([&] { return done->load(); });
  }
  // Its pool and this hold it, and nothing else.
  bool released() const { return buffer.use_count() == 2; }

  Bytes buffer;
  int64_t bytes;
  std::shared_ptr<std::atomic<bool>> done = std::make_shared<std::atomic<bool>>(false);
};

struct End {
  End(Node& node, Link::End end, Duration patience)
      : pool(end == Link::End::kSender ? node.sync->outgoing : node.sync->incoming),
        link(*node.sync->backends[0]->Connect(
            {.end = end, .sync = node.sync, .local_host = "127.0.0.1", .patience = patience}, owner)) {}

  Transfer Move(int64_t bytes, uint8_t seed = 0) {
    Transfer transfer{*pool.Take(bytes), bytes};
    if (seed != 0) transfer.Fill(seed);
    link->Move({.host = transfer.buffer, .host_bytes = bytes}, [done = transfer.done] { *done = true; });
    return transfer;
  }

  BufferPool& pool;
  std::shared_ptr<FakeOwner> owner = std::make_shared<FakeOwner>();
  std::shared_ptr<Link> link;
};

struct Pair {
  Pair(Node& from, Node& to, Duration patience = kLongestWait)
      : sender(from, Link::End::kSender, patience), receiver(to, Link::End::kReceiver, patience) {
    sender.owner->SetPeer(receiver.link);
    receiver.owner->SetPeer(sender.link);
  }

  void Start() {
    sender.link->Start();
    receiver.link->Start();
  }
  testing::AssertionResult Connects() {
    Start();
    const auto ready = [&] {
      return !sender.owner->heard().via.empty() && !receiver.owner->heard().via.empty();
    };
    Soon([&] { return ready() || !failure().ok(); });
    return ready() ? testing::AssertionSuccess() : testing::AssertionFailure() << failure();
  }
  testing::AssertionResult Carries(int64_t bytes, uint8_t seed = 1) {
    const Transfer out = sender.Move(bytes, seed);
    const Transfer in = receiver.Move(bytes);
    Soon([&] { return (*out.done && *in.done) || !failure().ok(); });
    if (!*out.done || !*in.done) return testing::AssertionFailure() << "not done: " << failure();
    return in.Holds(seed) ? testing::AssertionSuccess() : testing::AssertionFailure() << "wrong bytes";
  }
  absl::Status failure() const {
    absl::Status status = sender.owner->heard().failed;
    status.Update(receiver.owner->heard().failed);
    return status;
  }
  void ChangeOffers(const std::function<void(pb::RdmaOffer&)>& change) const {
    sender.owner->SetFilter([change](pb::RdmaNote& note) {
      if (note.has_offer()) change(*note.mutable_offer());
      return true;
    });
  }

  End sender;
  End receiver;
};

// Sets a variable for one test.
class ScopedSetting {
 public:
  ScopedSetting(const char* variable, const char* value)
      : variable_(variable), old_(rdma::Setting(variable)) {
    setenv(variable, value, 1);
  }
  ~ScopedSetting() { old_.empty() ? unsetenv(variable_) : setenv(variable_, old_.c_str(), 1); }

 private:
  const char* const variable_;
  const std::string old_;
};

class RdmaLinkTest : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    setenv("FI_PROVIDER", "tcp", /*replace=*/0);
    PrepareFabricEnvironment();
  }

  // A read of that offer must fail and bring nothing. Other links must not notice, and a new one must work.
  void ExpectRefusal(const std::function<void(pb::RdmaOffer&)>& change) {
    Node bystander;
    Pair other(from_, bystander);
    Pair pair(from_, to_);
    ASSERT_TRUE(other.Connects());
    ASSERT_TRUE(pair.Connects());
    pair.ChangeOffers(change);
    const Transfer out = pair.sender.Move(4096, 7);
    const Transfer in = pair.receiver.Move(4096);
    EXPECT_THAT(pair.receiver.owner->AwaitFailure().ToString(),
                HasSubstr("UNAVAILABLE: libfabric cannot read"));
    EXPECT_FALSE(*in.done || *out.done);
    EXPECT_EQ(std::count(in.buffer.get(), in.buffer.get() + in.bytes, std::byte{0}), in.bytes);
    EXPECT_TRUE(other.Carries(4096));
    Pair again(from_, to_);
    ASSERT_TRUE(again.Connects());
    EXPECT_TRUE(again.Carries(4096));
  }

  Node from_;
  Node to_;
};

TEST_F(RdmaLinkTest, CarriesMovesOfAnySizeInOrder) {
  Pair pair(from_, to_);
  ASSERT_TRUE(pair.Connects());
  EXPECT_THAT(pair.receiver.owner->heard().via, HasSubstr(rdma::Setting("FI_PROVIDER")));
  const std::vector<int64_t> sizes = {1, 0, kBufferBytes, 65537, kBufferBytes + 1};
  std::vector<Transfer> out;
  std::vector<Transfer> in;
  for (size_t i = 0; i < sizes.size(); ++i) {
    out.push_back(pair.sender.Move(sizes[i], i + 1));
    in.push_back(pair.receiver.Move(sizes[i]));
  }
  ASSERT_TRUE(out.back().Finishes() && in.back().Finishes()) << pair.failure();
  for (size_t i = 0; i < sizes.size(); ++i)
    EXPECT_TRUE(*out[i].done && *in[i].done && in[i].Holds(i + 1)) << i;
}

TEST_F(RdmaLinkTest, SplitsAMoveThatIsLongerThanTheProviderReads) {
  Node to([](const std::string& host) {
    absl::StatusOr<std::vector<rdma::Device>> devices = Rails(1)(host);
    if (devices.ok()) devices->front().info->ep_attr->max_msg_size = 1000;
    return devices;
  });
  Pair pair(from_, to);
  ASSERT_TRUE(pair.Connects());
  EXPECT_TRUE(pair.Carries(100'001));
}

TEST_F(RdmaLinkTest, StripesOverUnequalCountsOfRails) {
  for (const auto& [senders, receivers] : {std::pair(2, 2), std::pair(1, 2), std::pair(2, 1)}) {
    Node from(Rails(senders));
    Node to(Rails(receivers));
    Pair pair(from, to);
    ASSERT_TRUE(pair.Connects());
    EXPECT_TRUE(pair.Carries(300'000));
    // A move fails if either lane's key is wrong, so it uses both.
    pair.ChangeOffers([lane = senders - 1](pb::RdmaOffer& offer) {
      ASSERT_EQ(offer.places_size(), 2);
      offer.mutable_places(lane)->set_key(offer.places(lane).key() ^ 0x5555);
    });
    EXPECT_FALSE(pair.Carries(300'000));
  }
}

TEST_F(RdmaLinkTest, LeavesOutARailThatFailsItsTest) {
  Node from(Rails(2));
  Node to(Rails(2));
  Pair pair(from, to);
  pair.sender.owner->SetFilter([](pb::RdmaNote& note) {
    if (note.has_lanes()) note.mutable_lanes()->mutable_lanes(0)->mutable_test()->set_key(0x5555);
    return true;
  });
  ASSERT_TRUE(pair.Connects());
  EXPECT_THAT(pair.receiver.owner->heard().degraded.ToString(),
              HasSubstr("leaves out a rail: the test read"));
  EXPECT_TRUE(pair.Carries(300'000));
}

TEST_F(RdmaLinkTest, LeavesOutARailThatDoesNotAnswer) {
  // An idle endpoint is not polled, so it accepts no connection.
  std::promise<std::string> silent;
  Pair idle(from_, to_);
  idle.receiver.owner->SetFilter([&](pb::RdmaNote& note) {
    if (note.has_hello()) silent.set_value(note.hello().rails(0).address());
    return true;
  });
  ASSERT_TRUE(idle.Connects());
  Node from(Rails(2));
  Node to(Rails(2));
  Pair pair(from, to);
  pair.sender.owner->SetFilter([address = silent.get_future().get()](pb::RdmaNote& note) {
    if (note.has_lanes()) note.mutable_lanes()->mutable_lanes(1)->mutable_sender_rail()->set_address(address);
    return true;
  });
  ASSERT_TRUE(pair.Connects());
  EXPECT_THAT(pair.receiver.owner->heard().degraded.ToString(), HasSubstr("did not finish in time"));
  EXPECT_TRUE(pair.Carries(300'000));
}

TEST_F(RdmaLinkTest, FailsATestReadThatBringsOtherBytes) {
  Pair pair(from_, to_);
  pair.sender.owner->SetFilter([](pb::RdmaNote& note) {
    note.mutable_lanes()->mutable_test_bytes()->front() ^= 1;
    return true;
  });
  EXPECT_FALSE(pair.Connects());
  EXPECT_THAT(pair.failure().ToString(), HasSubstr("wrong bytes"));
}

TEST_F(RdmaLinkTest, TimesOutOnASenderThatClosedBeforeTheTest) {
  std::promise<std::string> lanes;
  Pair pair(from_, to_, milliseconds(200));
  pair.sender.owner->SetFilter([&](pb::RdmaNote& note) {
    lanes.set_value(note.SerializeAsString());
    return false;
  });
  pair.Start();
  const std::string note = lanes.get_future().get();
  from_.sync.reset();
  pair.receiver.link->Hear(note);
  EXPECT_THAT(pair.receiver.owner->AwaitFailure().ToString(), HasSubstr("the test read on"));
}

TEST_F(RdmaLinkTest, RefusesAWrongKey) {
  ExpectRefusal(
      [](pb::RdmaOffer& offer) { offer.mutable_places(0)->set_key(offer.places(0).key() ^ 0x5555); });
}

TEST_F(RdmaLinkTest, RefusesAReadPastABuffer) {
  ExpectRefusal([](pb::RdmaOffer& offer) {
    offer.mutable_places(0)->set_address(offer.places(0).address() + kBufferBytes - offer.bytes() + 1);
  });
}

TEST_F(RdmaLinkTest, RefusesAnotherSyncsKey) {
  Node other_from;
  Node other_to;
  Pair other(other_from, other_to);
  ASSERT_TRUE(other.Connects());
  std::promise<pb::RdmaOffer> seen;
  other.ChangeOffers([&](pb::RdmaOffer& offer) { seen.set_value(offer); });
  const Transfer secret = other.sender.Move(4096, 9);
  ExpectRefusal([stolen = seen.get_future().get()](pb::RdmaOffer& offer) { offer = stolen; });
}

TEST_F(RdmaLinkTest, FailsOnMovesOfDifferentSizes) {
  for (const int64_t expected : {4095, 4097}) {
    Pair pair(from_, to_);
    ASSERT_TRUE(pair.Connects());
    pair.sender.Move(4096);
    pair.receiver.Move(expected);
    EXPECT_THAT(pair.receiver.owner->AwaitFailure().ToString(), HasSubstr("offered 4096 bytes"));
  }
}

TEST_F(RdmaLinkTest, ExposesNothingOutsideAnArena) {
  for (const Payload& payload :
       {Payload{HeapBuffer(64), 64}, Payload{*from_.sync->outgoing.Take(1), kBufferBytes + 1}}) {
    Pair pair(from_, to_);
    ASSERT_TRUE(pair.Connects());
    pair.sender.link->Move(payload, [] { ADD_FAILURE(); });
    EXPECT_THAT(pair.sender.owner->AwaitFailure().ToString(), HasSubstr("does not lie in a buffer"));
  }
}

TEST_F(RdmaLinkTest, FailsOnAMalformedNote) {
  using Note = pb::RdmaNote;
  struct Case {
    Note::KindCase kind;
    std::function<void(Note&)> change;
    const char* cause;
  };
  const auto lane = [](Note& note) { return note.mutable_lanes()->mutable_lanes(0); };
  const Case cases[] = {
      {Note::kHello, [](Note& note) { note.Clear(); }, "out of place"},
      {Note::kHello, [](Note& note) { note.mutable_release(); }, "out of place"},
      {Note::kHello, [](Note& note) { note.mutable_tested()->add_lanes(0); }, "out of place"},
      {Note::kHello, [](Note& note) { note.mutable_hello()->clear_rails(); }, "no rails"},
      {Note::kHello, [](Note& note) { note.mutable_hello()->set_provider("other"); }, "same FI_PROVIDER"},
      {Note::kHello, [](Note& note) { note.mutable_hello()->mutable_rails(0)->set_address("x"); },
       "another kind"},
      {Note::kLanes, [](Note& note) { note.mutable_offer(); }, "out of place"},
      {Note::kLanes, [](Note& note) { note.mutable_lanes()->clear_lanes(); }, "no lanes"},
      {Note::kLanes, [](Note& note) { note.mutable_lanes()->clear_test_bytes(); }, "no lanes"},
      {Note::kLanes, [&](Note& note) { lane(note)->set_receiver_rail(1); }, "unknown rail"},
      {Note::kLanes, [&](Note& note) { lane(note)->clear_sender_rail(); }, "another kind"},
      {Note::kTested, [](Note& note) { note.mutable_tested()->clear_lanes(); }, "no lane"},
      {Note::kTested, [](Note& note) { note.mutable_tested()->add_lanes(0); }, "not offered"},
      {Note::kTested, [](Note& note) { note.mutable_tested()->set_lanes(0, UINT32_MAX); }, "not offered"},
      {Note::kOffer, [](Note& note) { note.mutable_offer()->set_bytes(-1); }, "where its bytes are"},
      {Note::kOffer, [](Note& note) { note.mutable_offer()->clear_places(); }, "where its bytes are"},
      {Note::kOffer, [](Note& note) { note.mutable_offer()->set_bytes(INT64_MAX); }, "the peer offered"},
      {Note::kRelease, [](Note& note) { note.mutable_hello(); }, "out of place"},
  };
  Node bystander;
  Pair other(from_, bystander);
  ASSERT_TRUE(other.Connects());
  for (const Case& each : cases) {
    SCOPED_TRACE(&each - cases);
    Node from;
    Pair pair(from, to_);
    const FakeOwner::Filter filter = [each](Note& note) {
      if (note.kind_case() == each.kind) each.change(note);
      return true;
    };
    pair.sender.owner->SetFilter(filter);
    pair.receiver.owner->SetFilter(filter);
    if (pair.Connects()) {
      EXPECT_FALSE(pair.Carries(64));
    }
    EXPECT_THAT(pair.failure().ToString(), HasSubstr(each.cause));
  }
  Pair pair(from_, to_);
  ASSERT_TRUE(pair.Connects());
  pair.sender.link->Hear("\xff\xff\xff");
  EXPECT_THAT(pair.sender.owner->AwaitFailure().ToString(), HasSubstr("cannot be parsed"));
  EXPECT_TRUE(other.Carries(64));
}

TEST_F(RdmaLinkTest, KeepsAnAbortedOfferUntilItsEndpointHasClosed) {
  Pair pair(from_, to_);
  Pair other(from_, to_);
  ASSERT_TRUE(pair.Connects());
  ASSERT_TRUE(other.Connects());
  const Transfer abandoned = pair.sender.Move(4096, 1);
  const Transfer first = other.sender.Move(4096, 2);
  const Transfer last = other.sender.Move(4096, 3);
  other.receiver.Move(4096);
  ASSERT_TRUE(first.Finishes());
  pair.sender.link->Abort(Unavailable("the receiver has gone."));

  // A new link gets new endpoints, while the busy one goes on with the old.
  Pair next(from_, to_);
  ASSERT_TRUE(next.Connects());
  EXPECT_FALSE(abandoned.released());
  other.receiver.Move(4096);
  EXPECT_TRUE(last.Finishes());
  EXPECT_TRUE(absl::IsCancelled(other.sender.owner->AwaitFailure()));
  EXPECT_TRUE(Soon([&] { return abandoned.released(); }));
  EXPECT_FALSE(*abandoned.done);
  EXPECT_TRUE(next.Carries(4096));
}

TEST_F(RdmaLinkTest, NeverWritesToABufferThatItHasLetGo) {
  Node sound;
  Pair pair(from_, to_);
  Pair other(sound, to_);
  ASSERT_TRUE(pair.Connects());
  ASSERT_TRUE(other.Connects());
  // While the sender's thread is held, a provider that runs on sockets answers no read.
  const auto offered = std::make_shared<std::atomic<bool>>(false);
  const auto resume = std::make_shared<std::atomic<bool>>(false);
  pair.sender.owner->SetFilter([offered, resume, receiver = pair.receiver.link](pb::RdmaNote& note) {
    receiver->Hear(note.SerializeAsString());
    *offered = true;
    Soon([&] { return resume->load(); });
    return false;
  });
  const Transfer in = pair.receiver.Move(4096);
  pair.sender.Move(4096, 1);
  ASSERT_TRUE(Soon([&] { return offered->load(); }));
  EXPECT_TRUE(other.Carries(4096));

  pair.receiver.link->Abort(Timeout("the link has hung."));
  EXPECT_TRUE(Soon([&] { return in.released(); }));
  EXPECT_TRUE(absl::IsCancelled(other.receiver.owner->AwaitFailure()));
  in.Fill(2);
  *resume = true;
  Pair again(from_, to_);
  ASSERT_TRUE(again.Connects());
  EXPECT_TRUE(again.Carries(4096));
  EXPECT_TRUE(in.Holds(2));
}

TEST_F(RdmaLinkTest, AnIdleLinkEndsWithoutDisturbingTheOthers) {
  Pair pair(from_, to_);
  Pair other(from_, to_);
  ASSERT_TRUE(pair.Connects());
  ASSERT_TRUE(other.Connects());
  ASSERT_TRUE(pair.Carries(4096));
  pair.sender.link->Abort(Unavailable("the receiver has gone."));
  pair.receiver.link->Abort(Unavailable("the sender has gone."));
  EXPECT_EQ(pair.sender.owner.use_count(), 1);
  EXPECT_TRUE(other.Carries(4096));
  EXPECT_TRUE(other.Carries(4096));
}

TEST_F(RdmaLinkTest, HoldsNoOwnerOnceAbortedEvenInTheMiddleOfACall) {
  Pair pair(from_, to_);
  std::promise<void> called;
  pair.receiver.owner->SetFilter([&](pb::RdmaNote&) {
    called.set_value();
    std::this_thread::sleep_for(milliseconds(50));
    return false;
  });
  pair.Start();
  called.get_future().wait();
  pair.receiver.link->Abort(Unavailable("the agent is shutting down."));
  EXPECT_EQ(pair.receiver.owner.use_count(), 1);
}

TEST_F(RdmaLinkTest, CostsNoTimeWhileIdle) {
  Pair pair(from_, to_);
  ASSERT_TRUE(pair.Connects());
  {
    // A peer that has come and gone must leave nothing that keeps waking the thread.
    Node gone;
    ASSERT_TRUE(Pair(from_, gone).Connects());
  }
  ASSERT_TRUE(pair.Carries(4096));
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(milliseconds(300));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 20);
}

// What the process has from malloc, or has pinned if that is more. A sanitizer hides the first.
int64_t AllocatedOrPinnedBytes() {
  const struct mallinfo2 heap = mallinfo2();
  int64_t pinned_kib = 0;
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (word == "VmPin:") status >> pinned_kib;
  }
  return std::max(static_cast<int64_t>(heap.uordblks + heap.hblkhd), pinned_kib << 10);
}

TEST_F(RdmaLinkTest, EndpointsAreInTheLedgerUntilTheLastLinkHasGone) {
  ASSERT_TRUE(ExamineFabric().rails.ok());
  const int64_t before = AllocatedOrPinnedBytes();
  std::optional<Pair> pair(std::in_place, from_, to_);
  std::optional<Pair> other(std::in_place, from_, to_);
  ASSERT_TRUE(pair->Connects());
  const int64_t granted = from_.endpoint_bytes();
  EXPECT_GT(granted, 1 << 20);
  EXPECT_EQ(from_.ledger.Held("sync", Tag::kTransport), granted);
  EXPECT_LE(AllocatedOrPinnedBytes() - before, granted + to_.endpoint_bytes());

  ASSERT_TRUE(other->Connects());
  pair.reset();
  EXPECT_TRUE(other->Carries(64));
  EXPECT_EQ(from_.endpoint_bytes(), granted);
  other.reset();
  EXPECT_TRUE(Soon([&] { return from_.endpoint_bytes() + to_.endpoint_bytes() == 0; }));
}

TEST_F(RdmaLinkTest, AutoTakesOnlySpareMemoryAndGivesItBack) {
  constexpr int64_t kLimit = 64 << 20;
  Node to(Rails(1), Spec::Transport::kAuto);
  to.ledger.SetLimit("sync", kLimit);
  Pair pair(from_, to);
  ASSERT_TRUE(pair.Connects());
  const absl::StatusOr<Grant> everything = to.ledger.Acquire("sync", Tag::kStore, "a store", kLimit);
  EXPECT_TRUE(everything.ok()) << everything.status();
  EXPECT_TRUE(absl::IsCancelled(pair.receiver.owner->AwaitFailure()));

  Pair refused(from_, to);
  EXPECT_FALSE(refused.Connects());
  EXPECT_THAT(refused.failure().ToString(), HasSubstr("cannot spare"));
  EXPECT_EQ(to.ledger.Refusal("sync"), "");
}

TEST_F(RdmaLinkTest, ANamedTransportKeepsItsMemoryOrFails) {
  constexpr int64_t kLimit = 64 << 20;
  to_.ledger.SetLimit("sync", kLimit);
  Pair pair(from_, to_);
  ASSERT_TRUE(pair.Connects());
  EXPECT_FALSE(to_.ledger.Acquire("sync", Tag::kStore, "a store", kLimit).ok());
  EXPECT_TRUE(pair.Carries(64));

  Node small;
  small.ledger.SetLimit("sync", 1 << 20);
  Pair refused(from_, small);
  EXPECT_FALSE(refused.Connects());
  EXPECT_THAT(refused.failure().ToString(), HasSubstr("RESOURCE_EXHAUSTED: RDMA endpoints needs"));
}

TEST_F(RdmaLinkTest, ClosesEverythingWhenTheSyncEnds) {
  Pair pair(from_, to_);
  Pair late(from_, to_);
  ASSERT_TRUE(pair.Connects());
  const Transfer out = pair.sender.Move(4096, 1);
  from_.sync->closing.Raise(absl::CancelledError("deleted."));
  EXPECT_TRUE(absl::IsCancelled(pair.sender.owner->AwaitFailure()));
  EXPECT_TRUE(Soon([&] { return out.released() && from_.endpoint_bytes() == 0; }));
  late.sender.link->Start();
  EXPECT_TRUE(absl::IsCancelled(late.sender.owner->AwaitFailure()));
  EXPECT_FALSE(from_.sync->backends[0]->Connect({.end = Link::End::kSender}, late.sender.owner).ok());
}

TEST_F(RdmaLinkTest, LeavesTheLedgerEmptyWhenItsOwnThreadDropsTheSync) {
  Pair pair(from_, to_);
  ASSERT_TRUE(pair.Connects());
  std::promise<int64_t> held;
  const auto drop = [&] {
    from_.sync.reset();
    held.set_value(from_.ledger.Held("sync"));
  };
  pair.sender.link->Move({*from_.sync->outgoing.Take(64), 64}, drop);
  pair.sender.Move(64);
  pair.receiver.Move(64);
  EXPECT_EQ(held.get_future().get(), 0);
}

// The library is loaded once, so these need a process of their own.
class RdmaLibraryTest : public RdmaLinkTest {
 protected:
  static void InNewProcess(const std::function<void()>& test) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    const auto run = [&] {
      test();
      std::_Exit(HasFailure() ? 1 : 0);
    };
    EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
  }
};

TEST_F(RdmaLibraryTest, SaysWhatToInstallIfItIsMissing) {
  const ScopedSetting library("WEIGHTSYNC_FABRIC_LIBRARY", "/nowhere/libfabric.so.1");
  InNewProcess([&] {
    Pair pair(from_, to_);
    EXPECT_FALSE(pair.Connects());
    EXPECT_THAT(pair.failure().ToString(), HasSubstr("Install libfabric"));
    EXPECT_THAT(ExamineFabric().version.status().ToString(), HasSubstr("/nowhere/libfabric.so.1"));
  });
}

TEST_F(RdmaLibraryTest, LoadingLeavesSignalHandlersAlone) {
  InNewProcess([] {
    unsetenv("IPATH_NO_BACKTRACE");
    unsetenv("HFI_NO_BACKTRACE");
    EXPECT_TRUE(rdma::Libfabric::Load().ok());
    EXPECT_EQ(std::signal(SIGTERM, SIG_DFL), SIG_DFL);
  });
}

TEST(RdmaDevicesTest, AutoTakesAnImitationOnlyIfItIsAskedFor) {
  const auto suits = [](const char* provider, const char* asked) {
    const ScopedSetting setting("FI_PROVIDER", asked);
    return rdma::CheckSuitsAuto(provider).ok();
  };
  EXPECT_TRUE(suits("efa", ""));
  EXPECT_TRUE(suits("verbs;ofi_rxm", "^tcp"));
  EXPECT_TRUE(suits("tcp;ofi_rxm", "verbs,tcp"));
  EXPECT_FALSE(suits("tcp;ofi_rxm", ""));
  EXPECT_FALSE(suits("tcp;ofi_rxm", "^shm,tcp"));
  EXPECT_FALSE(suits("tcp;ofi_rxm", "ofi_rxm"));
  EXPECT_FALSE(suits("verbs;ofi_rxd", "verbs"));
}

TEST(RdmaDevicesTest, PairsRailsBySubnetAndThenInOrder) {
  using Pairs = std::vector<rdma::RailPair>;
  EXPECT_EQ(rdma::PairRails({"a", "b"}, {"b", "a"}), (Pairs{{0, 1}, {1, 0}}));
  EXPECT_EQ(rdma::PairRails({"a", "b"}, {"c", "d"}), (Pairs{{0, 0}, {1, 1}}));
  EXPECT_EQ(rdma::PairRails({"a", "b"}, {"b"}), (Pairs{{1, 0}}));
  EXPECT_EQ(rdma::PairRails({"", ""}, {"", "", ""}), (Pairs{{0, 0}, {1, 1}, {0, 2}}));
}

}  // namespace
}  // namespace weightsync::transport::rdma_test
// NOLINTEND(concurrency-mt-unsafe)
