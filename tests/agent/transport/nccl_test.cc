// What is particular to NCCL. The links talk to each other directly, with no sessions between them.

#include "agent/transport/nccl/nccl.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cstring>
#include <filesystem>

#include "agent/gpu/generation.h"
#include "agent/gpu/nccl_network.h"
#include "nccl.pb.h"
#include "tests/doubles/test_gpu.h"

namespace weightsync::transport::nccl_test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

constexpr int64_t kMiB = 1 << 20;
constexpr gpu::GpuLimits kSmall = {.memory = 64 * kMiB};

bool Soon(const std::function<bool()>& holds) {
  return *device::PollUntil(Clock::now() + 20s, [&]() -> absl::StatusOr<bool> { return holds(); });
}

// A double of one end's session.
class OwnerDouble final : public LinkOwner {
 public:
  struct Seen {
    std::string via;
    absl::Status degraded;
    absl::Status failure;
  };

  void Tell(std::string note) override {
    if (const std::shared_ptr<Link> link = other.lock()) link->Hear(note);
  }
  void Ready(std::string via) override {
    absl::MutexLock lock(&mutex_);
    seen_.via = std::move(via);
  }
  void Degrade(const absl::Status& cause) override {
    absl::MutexLock lock(&mutex_);
    seen_.degraded = cause;
  }
  void Fail(const absl::Status& cause) override {
    mutex_.Lock();
    seen_.failure.Update(cause);
    mutex_.Unlock();
    for (const std::weak_ptr<Link>& end : {own, other}) {
      if (const std::shared_ptr<Link> link = end.lock()) link->Abort(cause);
    }
  }
  Seen seen() const {
    absl::MutexLock lock(&mutex_);
    return seen_;
  }

  std::weak_ptr<Link> own;
  std::weak_ptr<Link> other;

 private:
  mutable absl::Mutex mutex_;
  Seen seen_ ABSL_GUARDED_BY(mutex_);
};

struct LinkPair {
  ~LinkPair() {
    for (const std::shared_ptr<Link>& link : {sender, receiver}) link->Abort(absl::CancelledError());
  }

  absl::Status failure() const {
    absl::Status failure = sending->seen().failure;
    failure.Update(receiving->seen().failure);
    return failure;
  }
  absl::Status AwaitFailure() const {
    Soon([&] { return !failure().ok(); });
    return failure();
  }
  void Move(const Payload& from, const Payload& to) {
    sender->Move(from, [done = done] { ++*done; });
    receiver->Move(to, [done = done] { ++*done; });
  }
  bool AwaitMoves(int moves) const {
    return Soon([&] { return *done == 2 * moves || !failure().ok(); }) && failure().ok();
  }

  const std::shared_ptr<OwnerDouble> sending = std::make_shared<OwnerDouble>();
  const std::shared_ptr<OwnerDouble> receiving = std::make_shared<OwnerDouble>();
  const std::shared_ptr<std::atomic<int>> done = std::make_shared<std::atomic<int>>();
  std::shared_ptr<Link> sender;
  std::shared_ptr<Link> receiver;
};

struct GpuNode {
  explicit GpuNode(const Account& account) : sync(std::make_shared<SyncContext>(account, true)) {}

  std::shared_ptr<Gpu> Add(int index, const gpu::GpuSupport& support = {}) {
    return contexts.emplace_back(sync->gpus.Take(OpenTestGpu(index, kSmall, support)))->gpu();
  }

  const std::shared_ptr<SyncContext> sync;
  const std::unique_ptr<Backend> backend = CreateNcclBackend(*sync);
  std::vector<std::shared_ptr<GpuContext>> contexts;
};

Payload Filled(Gpu& gpu, int64_t host_bytes, std::vector<ByteRange> ranges, uint64_t seed) {
  Payload payload{HeapBuffer(host_bytes), host_bytes, nullptr, std::move(ranges)};
  std::ranges::copy(RandomBytes(host_bytes, seed), payload.host.get());
  if (payload.ranges.empty()) return payload;
  payload.device = gpu.TakeBuffer(Gpu::Use::kReceive).value();
  WriteBytes(&gpu.device(), payload.device->data(), RandomBytes(payload.device->bytes(), seed + 1));
  return payload;
}

std::vector<std::byte> Carried(Gpu& gpu, const Payload& payload) {
  std::vector<std::byte> all(payload.host.get(), payload.host.get() + payload.host_bytes);
  for (const auto& [offset, bytes] : payload.ranges) {
    const std::vector<std::byte> range = ReadBytes(&gpu.device(), payload.device->data() + offset, bytes);
    all.insert(all.end(), range.begin(), range.end());
  }
  return all;
}

class NcclLinkTest : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_GPUS(2); }
  void TearDown() override {
    if (!OnDoubles()) return;
    SetFaults("");
    EXPECT_TRUE(Soon([] { return DoubleCount("communicators") == 0; }));
  }

  // Returns once both ends are ready, or one has failed.
  std::unique_ptr<LinkPair> Connect(const std::shared_ptr<Gpu>& to, Duration patience = 20s) {
    auto pair = std::make_unique<LinkPair>();
    pair->sender =
        from_.backend
            ->Connect({.end = Link::End::kSender, .sync = from_.sync, .patience = patience}, pair->sending)
            .value();
    pair->receiver =
        to_.backend
            ->Connect({.end = Link::End::kReceiver, .sync = to_.sync, .gpu = to, .patience = patience},
                      pair->receiving)
            .value();
    pair->sending->own = pair->receiving->other = pair->sender;
    pair->sending->other = pair->receiving->own = pair->receiver;
    pair->sender->Start();
    pair->receiver->Start();
    EXPECT_TRUE(Soon([&] {
      return !pair->failure().ok() ||
             (!pair->sending->seen().via.empty() && !pair->receiving->seen().via.empty());
    }));
    return pair;
  }

  memory::Ledger ledger_{1024 * kMiB};
  GpuNode from_{{ledger_, "sync"}};
  GpuNode to_{{ledger_, "sync"}};
};

TEST_F(NcclLinkTest, MovesThatWaitForTheTurnGoAsOneGroup) {
  SKIP_WITHOUT_DOUBLES();
  const std::shared_ptr<Gpu> from = from_.Add(0);
  const std::shared_ptr<Gpu> to = to_.Add(1);
  const std::unique_ptr<LinkPair> pair = Connect(to);
  const int64_t groups = DoubleCount("nccl_groups");
  std::shared_ptr<const void> turn = to->TakeTurn(Gpu::Use::kReceive, Clock::now());
  std::vector<std::pair<Payload, Payload>> moves;
  for (int i = 0; i < 4; ++i) {
    const std::vector<ByteRange> ranges = {{64, 1001}, {kMiB, 5000 + i}};
    moves.emplace_back(Filled(*from, 777 * i, ranges, 10 * i), Filled(*to, 777 * i, ranges, 100 + i));
    pair->Move(moves.back().first, moves.back().second);
  }
  turn = nullptr;
  ASSERT_TRUE(pair->AwaitMoves(4)) << pair->failure();
  EXPECT_EQ(DoubleCount("nccl_groups") - groups, 2) << "One at each end.";
  for (const auto& [sent, received] : moves) EXPECT_TRUE(Carried(*from, sent) == Carried(*to, received));
}

TEST_F(NcclLinkTest, StagesHostBytesAndAnotherGpusRangesThroughItsLastBuffers) {
  const std::shared_ptr<Gpu> from = from_.Add(0);
  const std::shared_ptr<Gpu> to = to_.Add(1);
  const std::shared_ptr<Gpu> other = OpenTestGpu(1, kSmall);
  const std::unique_ptr<LinkPair> pair = Connect(to);
  const std::vector<ByteRange> ranges = {{128, 70000}, {kMiB, kMiB}};
  const Payload sent = Filled(*other, 5 * kMiB + 3, ranges, 1);
  int moves = 0;
  std::vector<DeviceBuffer> taken;
  for (Gpu* short_of_buffers : {from.get(), to.get()}) {
    const Payload received = Filled(*to, sent.host_bytes, ranges, 5);
    while (DeviceBuffer buffer = short_of_buffers->TakeBuffer(Gpu::Use::kReceive).value_or(nullptr))
      taken.push_back(std::move(buffer));
    pair->Move(sent, received);
    ASSERT_TRUE(pair->AwaitMoves(++moves)) << pair->failure();
    EXPECT_TRUE(Carried(*other, sent) == Carried(*to, received));
  }
}

TEST_F(NcclLinkTest, SizesThatDifferFailTheLinkBeforeTheSenderPosts) {
  const std::shared_ptr<Gpu> from = from_.Add(0);
  const std::shared_ptr<Gpu> to = to_.Add(1);
  const std::pair<Payload, Payload> mismatches[] = {
      {Filled(*from, 100, {}, 1), Filled(*to, 99, {}, 1)},
      {Filled(*from, 2 * kMiB, {}, 1), Filled(*to, 2 * kMiB + 1, {}, 1)},
      {Filled(*from, 0, {{0, 64}}, 1), Filled(*to, 64, {}, 1)},
      {Filled(*from, 0, {{0, 64}}, 1), Filled(*to, 0, {{0, 32}, {64, 32}}, 1)}};
  for (const auto& [sent, received] : mismatches) {
    const std::unique_ptr<LinkPair> pair = Connect(to);
    pair->Move(sent, received);
    EXPECT_THAT(std::string(pair->AwaitFailure().message()), HasSubstr("disagree on the size"));
    EXPECT_EQ(*pair->done, 0);
  }
}

TEST_F(NcclLinkTest, ANoteOutOfTurnFailsTheLink) {
  from_.Add(0);
  const std::shared_ptr<Gpu> to = to_.Add(1);
  pb::NcclNote hello;
  hello.mutable_hello();
  pb::NcclNote post;
  post.mutable_post()->add_parts();
  for (const auto& [end, note] :
       {std::pair(&LinkPair::sender, hello), std::pair(&LinkPair::receiver, post)}) {
    const std::unique_ptr<LinkPair> pair = Connect(to);
    ((*pair).*end)->Hear(note.SerializeAsString());
    EXPECT_THAT(std::string(pair->failure().message()), HasSubstr("malformed note"));
  }
}

TEST_F(NcclLinkTest, ASenderTakesAnIdleGpuThenTheReceiversRailThenTheLeastLoaded) {
  SKIP_WITHOUT_DOUBLES();
  const std::vector<std::shared_ptr<Gpu>> own = {from_.Add(0), from_.Add(1), from_.Add(2)};
  std::vector<std::shared_ptr<Link>> links;
  const auto chosen_for = [&](int rail) {
    pb::NcclNote note;
    note.mutable_hello()->set_rail(rail);
    links.push_back(
        from_.backend
            ->Connect({.end = Link::End::kSender, .sync = from_.sync}, std::make_shared<OwnerDouble>())
            .value());
    links.back()->Start();
    links.back()->Hear(note.SerializeAsString());
    return std::ranges::find(own, links.back()->gpu()) - own.begin();
  };
  for (const int rail : {2, 2, 2, 0, 0}) EXPECT_EQ(chosen_for(rail), rail);
  EXPECT_EQ(chosen_for(7), 1);
  gpu::Generation engine;
  engine.MoveTo(own[1]->uuid());
  engine.Set(true);
  EXPECT_EQ(chosen_for(1), 0);
  for (const std::shared_ptr<Link>& link : links) link->Abort(absl::CancelledError());
}

TEST_F(NcclLinkTest, OnlyTheWarmUpRunsOnAGpuThatIsGenerating) {
  const std::shared_ptr<Gpu> from = from_.Add(0);
  const std::shared_ptr<Gpu> to = to_.Add(1);
  gpu::Generation engines[3];
  for (int i = 0; i < 3; ++i) {
    engines[i].MoveTo((i == 0 ? from : to)->uuid());
    engines[i].Set(true);
  }
  const std::unique_ptr<LinkPair> pair = Connect(to);
  ASSERT_EQ(pair->failure(), absl::OkStatus());
  EXPECT_TRUE(absl::IsPermissionDenied(pair->sender->Busy()));
  engines[0].Set(false);
  EXPECT_EQ(pair->sender->Busy(), absl::OkStatus());
  engines[1].Set(false);
  EXPECT_TRUE(absl::IsPermissionDenied(to_.backend->Usable(to.get()))) << "The other rank has not paused.";
  engines[2].Set(false);
  EXPECT_EQ(to_.backend->Usable(to.get()), absl::OkStatus());
  pair->Move(Filled(*from, 100, {}, 1), Filled(*to, 100, {}, 2));
  ASSERT_TRUE(pair->AwaitMoves(1));

  engines[2].Set(true);
  pair->Move(Filled(*from, 100, {}, 1), Filled(*to, 100, {}, 2));
  EXPECT_TRUE(absl::IsPermissionDenied(pair->AwaitFailure()));
  EXPECT_EQ(*pair->done, 2);
}

TEST_F(NcclLinkTest, AWarmUpLandsInASlotOfItsOwnAndNeverInTheZerosThatGoToOthers) {
  const std::shared_ptr<Gpu> from = from_.Add(0);
  const std::shared_ptr<Gpu> to = to_.Add(1);
  const std::vector<std::byte> noise = RandomBytes(Gpu::kWarmUpBytes, 1);
  WriteBytes(&from->device(), from->zeros()->data(), noise);
  const std::shared_ptr<const Gpu::LinkSlot> other = to->TakeLinkSlot().value();
  const std::vector<std::byte> zeros(Gpu::kWarmUpBytes);
  WriteBytes(&to->device(), other->buffer->data() + other->offset, zeros);

  const std::unique_ptr<LinkPair> pair = Connect(to);
  ASSERT_EQ(pair->failure(), absl::OkStatus());
  EXPECT_EQ(ReadBytes(&to->device(), to->zeros()->data(), Gpu::kWarmUpBytes), zeros);
  EXPECT_EQ(ReadBytes(&to->device(), other->buffer->data() + other->offset, Gpu::kWarmUpBytes), zeros);
  EXPECT_EQ(ReadBytes(&to->device(), other->buffer->data() + Gpu::kWarmUpBytes, Gpu::kWarmUpBytes), noise);
}

TEST_F(NcclLinkTest, ALinkThatHangsLetsGoOfHostBytesAndTurnsAndPausesItsGpu) {
  SKIP_WITHOUT_DOUBLES();
  const std::shared_ptr<Gpu> from = from_.Add(0);
  const std::shared_ptr<Gpu> to = to_.Add(1);
  const std::unique_ptr<LinkPair> pair = Connect(to, 500ms);
  SetFaults("nccl-transfer stall\nncclCommAbort hang\n");
  const Payload sent = Filled(*from, 100, {}, 1);
  const Payload received = Filled(*to, 100, {}, 2);
  pair->Move(sent, received);
  EXPECT_TRUE(absl::IsDeadlineExceeded(pair->AwaitFailure()));
  EXPECT_TRUE(Soon([&] { return !to_.backend->Usable(to.get()).ok(); }));
  EXPECT_EQ(sent.host.use_count() + received.host.use_count(), 2);
  EXPECT_EQ(from_.sync.use_count() + to_.sync.use_count(), 2);
  EXPECT_NE(from->TakeTurn(Gpu::Use::kSend, Clock::now()), nullptr);
  EXPECT_NE(to->TakeTurn(Gpu::Use::kReceive, Clock::now()), nullptr);
  EXPECT_EQ(DoubleCount("communicators"), 2) << "Both threads are still inside NCCL.";
}

TEST_F(NcclLinkTest, EndsWithTheLastRankOnItsGpu) {
  const std::shared_ptr<Gpu> from = from_.Add(0);
  const std::unique_ptr<LinkPair> pair = Connect(to_.Add(1));
  from_.contexts.clear();
  EXPECT_TRUE(absl::IsCancelled(pair->AwaitFailure()));
  EXPECT_TRUE(Soon([&] { return from->links() == 0; }));
}

TEST_F(NcclLinkTest, SaysWhichNetworkItUsesAndWhenThatIsTooSlow) {
  from_.Add(0, {.nccl_network = "Socket", .nccl_speed = absl::UnavailableError("it could be verbs.")});
  const std::unique_ptr<LinkPair> pair = Connect(to_.Add(1, {.nccl_network = "Socket"}));
  EXPECT_THAT(pair->receiving->seen().via, testing::StartsWith("sockets, from rail "));
  EXPECT_EQ(pair->sending->seen().degraded.message(), "it could be verbs.");
  EXPECT_EQ(pair->receiving->seen().degraded.message(), "at the sender, it could be verbs.");

  EXPECT_THAT(std::string(Connect(to_.Add(1, {.nccl_network = "IB"}))->failure().message()),
              HasSubstr("sockets at the sender and verbs at the receiver"));
}

TEST(NcclNetworkTest, SocketsAreTooSlowOnlyBesideAnRdmaDevice) {
  EXPECT_EQ(gpu::NcclNetworkIn("a:1:2 [0] NCCL INFO Using network AWS Libfabric\nmore\n"), "AWS Libfabric");
  EXPECT_EQ(gpu::NcclNetworkIn("a:1:2 [0] NCCL INFO NET/IB : No device found.\n"), "");
  const std::string devices = testing::TempDir() + "rdma-devices-" + std::to_string(getpid());
  EXPECT_EQ(gpu::CheckNcclSpeed("Socket", devices), absl::OkStatus());
  std::filesystem::create_directories(devices + "/mlx5_3");
  EXPECT_EQ(gpu::CheckNcclSpeed("IB", devices), absl::OkStatus());
  EXPECT_THAT(std::string(gpu::CheckNcclSpeed("Socket", devices).message()), HasSubstr("mlx5_3"));
  std::filesystem::remove_all(devices);
}

}  // namespace
}  // namespace weightsync::transport::nccl_test
