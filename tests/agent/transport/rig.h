#pragma once

// Agents' transports in one process, on loopback, with a script in the place of each node.

#include <gmock/gmock.h>

#include <future>
#include <list>
#include <thread>

#include "agent/delta/frame.h"
#include "agent/transport/agent_transport.h"
#include "tests/agent/model.h"
#include "tests/doubles/test_gpu.h"
#include "tests/fixture_folder.h"

namespace weightsync::transport {

// An authority, and the folders of those that it has issued certificates to.
class TestAuthority {
 public:
  TestAuthority() {
    folder_.Write("empty", "");
    Run("-subj /CN=ca -keyout ca.key -out ca.crt");
  }

  Credentials Issue(const std::string& identity) const {
    std::filesystem::create_directories(folder_.path() / identity);
    std::filesystem::copy(folder_.path() / kAuthorityFile, folder_.path() / identity,
                          std::filesystem::copy_options::skip_existing);
    Run(absl::StrCat("-subj /CN=", identity, " -CA ca.crt -CAkey ca.key -keyout ", identity, "/tls.key -out ",
                     identity,
                     "/tls.crt -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:", identity));
    return Credentials::Load(folder_.path() / identity, identity).value();
  }
  const std::filesystem::path& path() const { return folder_.path(); }

 private:
  void Run(const std::string& arguments) const {
    const std::string command =
        absl::StrCat("cd '", folder_.path().string(), "' && openssl req -x509 -newkey ec -pkeyopt ",
                     "ec_paramgen_curve:P-256 -nodes ", arguments, " 2>/dev/null");
    EXPECT_EQ(std::system(command.c_str()), 0) << command;  // NOLINT(concurrency-mt-unsafe)
  }

  FixtureFolder folder_;
};

// What a test does to one agent's links, whatever their back end.
struct LinkFaults {
  std::atomic<int> made = 0;
  std::atomic<int> moves_before_silence =
      INT_MAX;  // Later ones are swallowed. TCP is spared unless it is named.
  std::atomic<bool> garbles_notes = false;
};

// A real back end, behind a double that injects those faults.
class FaultyBackendDouble final : public Backend {
 public:
  FaultyBackendDouble(std::unique_ptr<Backend> real, LinkFaults& faults)
      : real_(std::move(real)), faults_(faults) {}

  Capabilities capabilities() const override { return real_->capabilities(); }
  absl::Status Usable(const Gpu* gpu) const override { return real_->Usable(gpu); }
  absl::StatusOr<std::shared_ptr<Link>> Connect(const LinkOptions& options,
                                                std::shared_ptr<LinkOwner> owner) override {
    ++faults_.made;
    ASSIGN_OR_RETURN(std::shared_ptr<Link> link, real_->Connect(options, std::move(owner)));
    return std::make_shared<FaultyLink>(std::move(link), faults_);
  }

 private:
  struct FaultyLink final : Link {
    FaultyLink(std::shared_ptr<Link> real, LinkFaults& faults) : real(std::move(real)), faults(faults) {}

    void Start() override { real->Start(); }
    void Hear(std::string_view note) override { real->Hear(faults.garbles_notes ? "\xff\xff\xff" : note); }
    void Move(Payload payload, Done done) override {
      if (faults.moves_before_silence-- > 0) real->Move(std::move(payload), std::move(done));
    }
    void Abort(const absl::Status& cause) override { real->Abort(cause); }
    std::shared_ptr<Gpu> gpu() const override { return real->gpu(); }
    absl::Status Busy() const override { return real->Busy(); }

    const std::shared_ptr<Link> real;
    LinkFaults& faults;
  };

  const std::unique_ptr<Backend> real_;
  LinkFaults& faults_;
};

// A whole frame of so many elements of one byte, which no other piece's equals.
inline std::string TestFrame(uint32_t piece, int64_t bytes) {
  static const std::vector<std::byte> noise = RandomBytes(6 << 20, 1);
  return delta::EncodeWhole({piece, 0, 1}, ConstView::Dense(noise.data() + piece, 1, {bytes}));
}

// As in an agent, it is never destroyed: a link's thread may outlive its sync.
inline memory::Ledger& LastingLedger() {
  static auto& ledgers = *new std::list<memory::Ledger>;
  return ledgers.emplace_back(int64_t{4} << 30);
}

// One agent, with one sync.
class TestAgent {
 public:
  using Script = std::function<absl::Status(const pb::PieceQuery&, const Wait&, const BatchHandler&)>;
  struct Options {
    pb::Transport transport = pb::HOST;  // The one that has faults, and that the spec names.
    bool automatic = false;              // The spec says Auto instead.
    Duration timeout = std::chrono::minutes(2);
    AgentTransport::Options network = {Credentials::Load("", kAgentIdentity).value(), 2};
    int gpu = 0;  // Under NCCL.
    std::string address = "127.0.0.1:0";
    std::string sync = "sync";
  };

  // With no script it only receives.
  TestAgent(const Options& options, const Script& script)
      : transport_(AgentTransport::Start(options.network).value()) {
    Spec spec;
    spec.timeout = options.timeout;
    spec.transport = options.automatic               ? Spec::Transport::kAuto
                     : options.transport == pb::NCCL ? Spec::Transport::kNccl
                     : options.transport == pb::RDMA ? Spec::Transport::kRdma
                                                     : Spec::Transport::kHost;
    sync = std::make_shared<SyncContext>(Account{ledger, options.sync}, /*trusted_fabric=*/true);
    sync->SetSpec(spec);
    network = transport_->Join(sync, [](auto&&...) {});
    std::erase_if(sync->backends, [&](const auto& each) {
      return each->capabilities().transport != options.transport &&
             each->capabilities().transport != pb::HOST;
    });
    sync->backends.front() = std::make_unique<FaultyBackendDouble>(std::move(sync->backends.front()), faults);
    if (options.transport == pb::NCCL) gpu = sync->gpus.Take(OpenTestGpu(OnDoubles() ? options.gpu : 0));
    const auto read = [script](const pb::PieceQuery& query, Gpu*, const Wait& wait,
                               const BatchHandler& handler) { return script(query, wait, handler); };
    const auto meter = [this](const pb::PieceBatch& batch) { metered += batch.deliveries_size(); };
    const auto find = [read, meter, weak = std::weak_ptr(sync),
                       name = options.sync](const std::string& asked) -> absl::StatusOr<Service> {
      if (asked != name || weak.expired()) return Unavailable("it has no such sync.");
      return Service{weak.lock(), read, meter};
    };
    if (script == nullptr) return;
    listener_ = transport_->Listen(HostPort::Parse(options.address).value(), find, nullptr).value();
    address = listener_->address();
  }
  // As a process that is killed: its connections close with no word.
  ~TestAgent() {
    transport_->Stop();
    listener_ = nullptr;
    EndSync();
  }

  void EndSync() {
    if (sync != nullptr) sync->closing.Raise(Unavailable("the sync has ended."));
    network = nullptr;
    gpu = nullptr;
    sync = nullptr;
  }

  // For a rank that has paused.
  pb::PieceQuery Query() const {
    pb::PieceQuery query;
    query.set_sync(sync->account.sync);
    query.mutable_get()->set_paused(true);
    return query;
  }
  absl::Status Read(const std::string& from, const BatchHandler& handler,
                    const Wait& wait = LongWait()) const {
    return network->Dial(from)->Read(Query(), gpu != nullptr ? gpu->gpu().get() : nullptr, wait, handler);
  }

  memory::Ledger& ledger = LastingLedger();
  LinkFaults faults;
  std::atomic<int> metered = 0;  // The pieces that it has counted as sent.

 private:
  std::unique_ptr<AgentTransport> transport_;
  std::unique_ptr<Endpoint> listener_;

 public:
  std::shared_ptr<SyncContext> sync;
  std::unique_ptr<Network> network;
  std::shared_ptr<GpuContext> gpu;
  std::string address;
};

// Sends one piece in a batch of its own.
inline absl::Status SendPiece(uint32_t piece, int64_t bytes, const BatchHandler& handler) {
  const std::string frame = TestFrame(piece, bytes);
  pb::PieceBatch batch;
  batch.add_deliveries()->set_piece(piece);
  batch.mutable_deliveries(0)->add_sizes(frame.size());
  const Payload payload{HeapBuffer(std::ssize(frame)), std::ssize(frame)};
  std::memcpy(payload.host.get(), frame.data(), frame.size());
  return handler(std::move(batch), payload);
}

// Answers with a piece of each size, but for those that the query has had.
inline TestAgent::Script Sending(std::vector<int64_t> sizes) {
  return [sizes = std::move(sizes)](const pb::PieceQuery& query, const Wait&, const BatchHandler& handler) {
    for (uint32_t i = 0; i < sizes.size(); ++i) {
      if (std::ranges::count(query.get().answered(), i) == 0)
        RETURN_IF_ERROR(SendPiece(i, sizes[i], handler));
    }
    return absl::OkStatus();
  };
}

// Takes such an answer, and checks each of its bytes.
struct PieceChecker {
  absl::Status operator()(pb::PieceBatch&& batch, const Payload& payload) {
    for (const pb::Delivery& delivery : batch.deliveries()) {
      const std::string_view frame = FramesOf(delivery, payload).at(0);
      EXPECT_TRUE(frame == TestFrame(delivery.piece(), std::ssize(frame) - delta::kHeaderBytes))
          << delivery.piece();
      pieces.push_back(delivery.piece());
      sizes.push_back(std::ssize(frame) - delta::kHeaderBytes);
      transports.push_back(batch.transport());
      fallback = batch.fallback().detail();
    }
    return absl::OkStatus();
  }

  std::vector<uint32_t> pieces;
  std::vector<int64_t> sizes;
  std::vector<pb::Transport> transports;
  std::string fallback;  // Of the last.
};

}  // namespace weightsync::transport
