#pragma once

// The parts of trainer and rollout nodes, put together in one process with no network between them.

#include <sys/mman.h>
#include <sys/socket.h>

#include "agent/distribute/relay.h"
#include "agent/executor/executor.h"
#include "agent/executor/parser.h"
#include "agent/kernels/elements.h"
#include "agent/publish/piece_server.h"
#include "agent/publish/version_writer.h"
#include "tests/agent/model.h"

namespace weightsync {

// A rank that is inside a call. It carries out its pump's batches with the CPU's executor. Of the
// hooks, it answers `list` with its shards, and does nothing for the others.
class RankDouble {
 public:
  RankDouble(const TestModel& model, const Account& account, bool writable = false)
      : layout_(model.layout_message()), writable_(writable) {
    for (uint32_t i = 0; i < model.list().size(); ++i) {
      TestModel::Values& shard = values.emplace_back(model.At(i, 0));
      marks.emplace_back(shard.size() / 8);
      shards_.push_back({.address = reinterpret_cast<uint64_t>(shard.data()),
                         .axes = 1,
                         .type = static_cast<uint8_t>(list::Type::kBfloat16),
                         .width = 2,
                         .axis = {{std::ssize(shard), 1}}});
      marks_.push_back({reinterpret_cast<uint64_t>(marks.back().data()), 0});
    }
    int ends[2];
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    socket_ = Descriptor(ends[0]);
    memory = {"the rank", model.layout(),
              std::make_shared<window::Pump>(std::make_shared<window::Channel>(Descriptor(ends[1])),
                                             window::CreateHostWindow(account, "the rank", 2).value(), pool_,
                                             "the rank")};
    memory.pump->Open();
    thread_ = std::jthread([this] { Run(); });
  }
  ~RankDouble() { shutdown(socket_.get(), SHUT_RDWR); }

  // Takes other values, and marks the elements that differ.
  void Set(uint32_t shard, const TestModel::Values& next) {
    std::ranges::fill(marks[shard], 0);
    for (size_t i = 0; i < next.size(); ++i) {
      if (std::exchange(values[shard][i], next[i]) != next[i]) marks[shard][i / 8] |= 1 << i % 8;
    }
  }

  std::vector<TestModel::Values> values;
  std::vector<std::vector<uint8_t>> marks;
  RankMemory memory;

 private:
  // False once the socket is shut. A share comes with a `file`.
  bool Receive(pb::ToRank& message, Descriptor& file) const {
    uint32_t length = 0;
    iovec prefix{&length, sizeof(length)};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    msghdr header{
        .msg_iov = &prefix, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof(control)};
    if (recvmsg(socket_.get(), &header, MSG_WAITALL) <= 0) return false;
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&header))
      file = Descriptor(*reinterpret_cast<const int*>(CMSG_DATA(rights)));
    std::string bytes(length, '\0');
    return recv(socket_.get(), bytes.data(), length, MSG_WAITALL) == length && message.ParseFromString(bytes);
  }

  void Run() const {
    executor::Scope scope{writable_, shards_, marks_.data()};
    const window::Window& window = memory.pump->window();
    pb::ToRank message;
    for (Descriptor file; Receive(message, file);) {
      if (const pb::Share& share = message.share(); message.has_share()) {
        const int access = PROT_READ | (share.writable() ? PROT_WRITE : 0);
        void* const data = mmap(nullptr, share.bytes(), access, MAP_SHARED, file.get(), 0);
        scope.memories[share.memory()] = {static_cast<std::byte*>(data), share.bytes(), share.writable()};
      }
      if (message.has_hook()) {
        pb::Ack ack;
        ack.set_hook(true);
        if (message.hook().has_list()) *ack.mutable_inventory()->mutable_layout() = layout_;
        EXPECT_TRUE(memory.pump->Acknowledge(ack).ok());
      }
      if (!message.has_batch()) continue;
      scope.memories[list::kHostWindow] = {window.Slot(0), window.bytes(), true};
      executor::ParsedList list;
      ParseList(scope, list::kHostWindow, message.batch().list_offset(), message.batch().list_bytes(), list);
      executor::CreateCpuExecutor()->Run(list.tasks, *list.memory);
      for (int64_t i = 0; i < std::ssize(list.tasks); ++i) {
        list.tasks[i].result.done = 1;
        kernels::StoreElement(list.tasks[i].result, list.results, i);
      }
      pb::Ack ack;
      ack.set_slot(message.batch().slot());
      EXPECT_TRUE(memory.pump->Acknowledge(ack).ok());
    }
    scope.memories.erase(list::kHostWindow);
    for (const auto& [number, mapped] : scope.memories) munmap(mapped.data, mapped.bytes);
  }

  const pb::Layout layout_;
  const bool writable_;
  std::vector<ws_shard> shards_;
  std::vector<ws_marks> marks_;
  ThreadPool pool_{1};
  Descriptor socket_;
  std::jthread thread_;
};

// A trainer's node with one rank. The test takes the coordinator's place.
struct TestTrainer {
  using Plan = pb::PublishPlan;

  explicit TestTrainer(const TestModel& model) : model(model) {
    plan.set_changes(Plan::SNAPSHOT);
    plan.set_keep(Plan::STORE);
  }

  void Open(uint64_t version) {
    pb::OpenVersion open;
    open.set_version(version);
    open.set_incarnation(kTestIncarnation);
    *open.mutable_plan() = plan;
    if (!store.needed()) *open.mutable_sources() = model.sources();
    store.Open(open);
  }
  // The rank takes the model's values of that version.
  void Train(uint64_t version) {
    for (uint32_t i = 0; i < model.list().size(); ++i) rank.Set(i, model.At(i, version));
  }
  absl::StatusOr<publish::Published> Write(uint64_t version) {
    Open(version);
    ASSIGN_OR_RETURN(publish::Attempt attempt, store.AttemptAt(version));
    return publish::VersionWriter(store, std::move(attempt), kTestMember, rank.memory)
        .Write(marks, LongWait());
  }
  void Commit(uint64_t version) {
    retain.set_committed(version);
    retain.set_closed(version);
    store.Retain(retain);
  }
  publish::Published Publish(uint64_t version) {
    Train(version);
    publish::Published published = Write(version).value();
    Commit(version);
    return published;
  }

  const TestModel& model;
  Plan plan;
  pb::Marks marks;
  pb::Retain retain;
  memory::Ledger ledger{1 << 30};
  const Account account{ledger, "sync"};
  publish::TrainerStore store{account, kernels::CpuKernels(), 1, 0};
  RankDouble rank{model, account};
  publish::PieceServer server{account, store};
};

// Another node, which answers as `read` does.
struct PeerDouble final : transport::Peer {
  using Script = std::function<absl::Status(const pb::PieceQuery&, const Wait&, const BatchHandler&)>;

  // One that passes another's answers on, and counts them.
  explicit PeerDouble(transport::Peer& peer)
      : read([&peer](const pb::PieceQuery& query, const Wait& wait, const BatchHandler& handler) {
          return peer.Read(query, nullptr, wait, handler);
        }) {}
  explicit PeerDouble(Script read) : read(std::move(read)) {}

  absl::Status Read(const pb::PieceQuery& query, Gpu*, const Wait& wait,
                    const BatchHandler& handler) override {
    ++queries;
    return read(query, wait, [&](pb::PieceBatch&& batch, const Payload& payload) {
      for (const pb::Delivery& delivery : batch.deliveries()) frames += delivery.sizes_size();
      return handler(std::move(batch), payload);
    });
  }

  const Script read;
  std::atomic<int> queries = 0;
  std::atomic<int64_t> frames = 0;
};

using TestNetwork = std::map<std::string, transport::Peer*>;

// A rollout node.
struct TestNode {
  TestNode(const std::string& address, const TestNetwork& network)
      : parts(account,
              {"sync", address, timer,
               [&network](const std::string& peer) {
                 return std::shared_ptr<transport::Peer>(network.at(peer), [](auto) {});
               },
               [this] { return timeout; }, [this](pb::Reason::Code code) { ++fallbacks[code]; }},
              trainer_store, [this](uint64_t, uint64_t version, bool reached) {
                progress.Push({version, reached});
              }) {}

  // Its place in the lane's chain, after those relays, the nearest first.
  void SetChain(const std::vector<std::string>& relays, bool has_downstream = false) {
    pb::Retain retain;
    pb::Chain& chain = *retain.add_chains();
    chain.set_lane(kTestLane);
    chain.mutable_upstream()->Assign(relays.begin(), relays.end());
    chain.mutable_subscribed()->Assign(relays.begin(), relays.end());
    chain.set_has_downstream(has_downstream);
    if (parts.peers.SetChains(retain)) parts.subscriptions.OnChainsChanged();
  }
  // As one of its ranks would search other nodes.
  absl::Status Fetch(ReaderDouble& reader) {
    distribute::Upstream upstream{parts.peers};
    distribute::CachedSource cached(parts, &upstream.all);
    return reader.Get({&cached, &upstream.all});
  }

  Duration timeout = std::chrono::minutes(1);
  memory::Ledger ledger{1 << 30};
  const Account account{ledger, "sync"};
  Timer timer;
  publish::TrainerStore trainer_store{account, kernels::CpuKernels(), 1, 0};
  std::atomic<int> fallbacks[pb::Reason::Code_ARRAYSIZE] = {};
  Queue<std::pair<uint64_t, bool>> progress;  // Of its host copy.
  distribute::Distribution parts;
  distribute::Relay relay{parts};
};

// A trainer's node, and a rollout node that can reach it.
class NodesTest : public testing::Test {
 protected:
  explicit NodesTest(uint32_t pieces = 4, int64_t elements = 4096) : model_(pieces, elements) {}

  const TestModel model_;
  const std::shared_ptr<const distribute::Interest> interest_ =
      std::make_shared<distribute::Interest>(distribute::Interest{kTestLane, {model_.shared_list()}});
  TestTrainer trainer_{model_};
  PeerDouble egress_{trainer_.server};
  TestNetwork network_ = {{"trainer", &egress_}};
  TestNode node_{"first", network_};
};

}  // namespace weightsync
