#include "agent.grpc.pb.h"
#include "agent/server/listeners.h"
#include "agent/server/syncs.h"
#include "common/log.h"
#include "common/protocol.h"
#include "common/rpc.h"

namespace weightsync::server {
namespace {

using EventStream = grpc::ServerReaderWriter<pb::Directive, pb::Event>;

class PeerServer final : public Endpoint, public pb::Agent::Service {
 public:
  PeerServer(Credentials credentials, Syncs& syncs, transport::ProbeService& probes)
      : credentials_(std::move(credentials)), syncs_(syncs), probes_(probes) {}

  ~PeerServer() override {
    listener_ = nullptr;
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
  }

  // gRPC and the transport's sessions share one port, whose listener hands gRPC its connections.
  absl::Status Start(const HostPort& listen, transport::AgentTransport& transport) {
    grpc::ServerBuilder builder;
    ConfigureServer(builder);
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, credentials_.Server());
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return Unavailable("the agent cannot start its gRPC server.");
    absl::MutexLock lock(&mutex_);
    ASSIGN_OR_RETURN(
        listener_,
        transport.Listen(listen, std::bind_front(&PeerServer::FindService, this), [this](Descriptor socket) {
          grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
          connection.fd = socket.release();
          acceptor_->HandleNewConnection(&connection);
        }));
    ASSIGN_OR_RETURN(bound_, HostPort::Parse(listener_->address()));
    return absl::OkStatus();
  }

  std::string address() const override { return bound().ToString(); }

  grpc::Status Configure(grpc::ServerContext* context, const pb::Configuration* request,
                         pb::Observation* response) override {
    absl::Status status = credentials_.Require(*context, bound(), kOperatorIdentity, "configure an agent");
    if (status.ok()) status = syncs_.Configure(*request);
    if (status.ok()) *response = syncs_.Observe();
    return ToGrpc(status);
  }

  grpc::Status Observe(grpc::ServerContext* context, const pb::ObserveRequest*,
                       pb::Observation* response) override {
    const absl::Status status =
        credentials_.Require(*context, bound(), kOperatorIdentity, "observe an agent");
    if (status.ok()) *response = syncs_.Observe();
    return ToGrpc(status);
  }

  grpc::Status Attend(grpc::ServerContext* context, EventStream* stream) override {
    return ToGrpc(ServeNode(*context, *stream));
  }

 private:
  absl::Status ServeNode(grpc::ServerContext& context, EventStream& stream) {
    RETURN_IF_ERROR(credentials_.Require(context, bound(), kAgentIdentity, "join a sync"));
    pb::Event first;
    if (!stream.Read(&first) || !first.has_hello())
      return Unavailable("a connection must begin with a hello.");
    if (first.hello().protocol() != kProtocol) {
      return Unavailable("it speaks protocol ", kProtocol, ", and this node speaks ",
                         first.hello().protocol(), ".");
    }
    ASSIGN_OR_RETURN(const std::shared_ptr<CoordinatorHost> host,
                     syncs_.FindCoordinator(first.hello().sync()));
    Queue<pb::Directive> directives;
    const coordinator::ConnectionId connection = host->Attach(first.hello(), directives);
    absl::Status status = Converse<pb::Event>(
        stream, directives, [&](pb::Event&& event) { host->Handle(connection, event); },
        [&] { context.TryCancel(); });
    host->Detach(connection);
    LogSparingly(Level::kInfo, "a node's connection has ended",
                 {{"sync", first.hello().sync()}, {"node", first.hello().node()}});
    return status;
  }

  absl::StatusOr<transport::Service> FindService(const std::string& sync) {
    if (sync.empty()) return probes_.Find();
    ASSIGN_OR_RETURN(const std::shared_ptr<node::Node> found, syncs_.FindNode(sync));
    const auto read = [weak = std::weak_ptr(found)](const pb::PieceQuery& query, Gpu* gpu, const Wait& wait,
                                                    const BatchHandler& handler) {
      const std::shared_ptr<node::Node> node = weak.lock();
      if (node == nullptr) return Unavailable("the sync has ended there.");
      return node->Read(query, gpu, wait, handler);
    };
    const auto meter = [weak = std::weak_ptr(found)](const pb::PieceBatch& batch) {
      if (const std::shared_ptr<node::Node> node = weak.lock()) node->stats().Meter("sent", batch);
    };
    return transport::Service{found->sync_context(), read, meter};
  }

  HostPort bound() const {
    absl::MutexLock lock(&mutex_);
    return bound_;
  }

  const Credentials credentials_;
  Syncs& syncs_;
  transport::ProbeService& probes_;
  mutable absl::Mutex mutex_;
  HostPort bound_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Endpoint> listener_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Endpoint>> ServePeers(const HostPort& listen, const Credentials& credentials,
                                                     transport::AgentTransport& transport, Syncs& syncs,
                                                     transport::ProbeService& probes) {
  auto server = std::make_unique<PeerServer>(credentials, syncs, probes);
  RETURN_IF_ERROR(server->Start(listen, transport));
  return server;
}

}  // namespace weightsync::server
