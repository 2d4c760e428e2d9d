#include "agent/transport/agent_transport.h"

#include "agent/transport/attend.h"
#include "agent/transport/nccl/nccl.h"
#include "agent/transport/rdma/rdma.h"
#include "common/status.h"

namespace weightsync::transport {
namespace {

class SessionNetwork final : public Network {
 public:
  explicit SessionNetwork(ChooserContext context) : context_(std::move(context)) {}

  std::shared_ptr<Peer> Dial(const std::string& address) override {
    absl::MutexLock lock(&mutex_);
    if (const auto found = choosers_.find(address); found != choosers_.end()) return found->second;
    std::erase_if(choosers_,
                  [](const auto& entry) { return entry.second.use_count() == 1 && entry.second->blank(); });
    return choosers_[address] = std::make_shared<Chooser>(context_, address);
  }

  void Release() override {
    absl::MutexLock lock(&mutex_);
    for (const auto& [address, chooser] : choosers_) chooser->Release();
  }

 private:
  const ChooserContext context_;
  absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<Chooser>> choosers_ ABSL_GUARDED_BY(mutex_);
};

class SessionServer final : public Endpoint {
 public:
  explicit SessionServer(FindService find) : finder_(std::make_shared<Finder>()) {
    finder_->find = std::move(find);
  }
  ~SessionServer() override {
    listeners.clear();
    finder_->mutex.Lock();
    finder_->find = nullptr;
    finder_->mutex.Unlock();
    threads_->Close();
  }

  std::string address() const override { return listeners.front()->address(); }

  Reactor::Acceptors acceptors(TcpLinks& tcp, bool takes_sessions) const {
    const FindService find = [finder = finder_](const std::string& sync) -> absl::StatusOr<Service> {
      absl::ReaderMutexLock lock(&finder->mutex);
      return finder->find != nullptr ? finder->find(sync) : Unavailable("the agent is shutting down.");
    };
    return {[=, &tcp, threads = threads_](std::shared_ptr<Connection> connection, Purpose purpose,
                                          const absl::Status& allowed) {
      if (purpose == Purpose::kData) {
        tcp.Join(connection, allowed);
      } else {
        SenderSession::Accept(
            std::move(connection),
            takes_sessions ? allowed
                           : Unavailable("that address is only for weights. Use that of its --listen."),
            find, threads);
      }
    }};
  }

  std::vector<std::unique_ptr<Endpoint>> listeners;

 private:
  // A connection that has not said its hello yet may outlive the server.
  struct Finder {
    absl::Mutex mutex;
    FindService find;
  };

  const std::shared_ptr<Finder> finder_;
  const std::shared_ptr<QueryThreads> threads_ = std::make_shared<QueryThreads>();
};

}  // namespace

AgentTransport::AgentTransport(const Options& options)
    : credentials_(options.credentials),
      tcp_({[this](Reactor::Route route) { return reactor_->Dial(std::move(route), Purpose::kData); },
            options.interfaces, options.tcp_connections}) {}

absl::StatusOr<std::unique_ptr<AgentTransport>> AgentTransport::Start(const Options& options) {
  std::unique_ptr<AgentTransport> transport(new AgentTransport(options));
  ASSIGN_OR_RETURN(transport->reactor_, Reactor::Start(options.threads, options.credentials));
  return transport;
}

ChooserContext AgentTransport::Equip(const std::shared_ptr<SyncContext>& sync, Network::NcclNote note) {
  sync->backends.push_back(CreateNcclBackend(*sync));
  sync->backends.push_back(CreateRdmaBackend(*sync));
  sync->backends.push_back(tcp_.CreateBackend());
  std::erase(sync->backends, nullptr);
  return {sync, [this](const HostPort& address) { return reactor_->Dial({address}, Purpose::kQueries); },
          std::move(note)};
}

std::unique_ptr<Network> AgentTransport::Join(const std::shared_ptr<SyncContext>& sync,
                                              Network::NcclNote note) {
  return std::make_unique<SessionNetwork>(Equip(sync, std::move(note)));
}

absl::Status AgentTransport::Attend(const std::string& address, Queue<pb::Event>& events,
                                    const std::function<void(pb::Directive&&)>& handler,
                                    Interrupt& interrupt) {
  return AttendByGrpc(credentials_, address, events, handler, interrupt);
}

absl::StatusOr<std::unique_ptr<Endpoint>> AgentTransport::Listen(const HostPort& address, FindService find,
                                                                 std::function<void(Descriptor)> other) {
  auto server = std::make_unique<SessionServer>(std::move(find));
  absl::StatusOr<std::unique_ptr<Endpoint>> listener = reactor_->Listen(
      address, {server->acceptors(tcp_, /*takes_sessions=*/true).transfer, std::move(other)});
  if (!listener.ok()) return CannotListen(address, "--listen");
  server->listeners.push_back(*std::move(listener));
  ASSIGN_OR_RETURN(const HostPort bound, HostPort::Parse(server->address()));
  tcp_.SetPort(bound.port);
  for (const Interface& each : tcp_.settings().interfaces) {
    if (each.IsCoveredBy(bound.host)) continue;
    listener =
        reactor_->Listen({each.address, bound.port}, server->acceptors(tcp_, /*takes_sessions=*/false));
    if (!listener.ok()) return CannotListen({each.address, bound.port}, "--interfaces");
    server->listeners.push_back(*std::move(listener));
  }
  return server;
}

}  // namespace weightsync::transport
