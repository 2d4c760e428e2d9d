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
  PeerServer(HostPort listen, Credentials credentials, Syncs& syncs)
      : bound_(std::move(listen)), credentials_(std::move(credentials)), syncs_(syncs) {
    grpc::ServerBuilder builder;
    ConfigureServer(builder);
    builder.AddListeningPort(bound_.ToString(), credentials_.Server(), &bound_.port);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
  }

  ~PeerServer() override {
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
  }

  bool started() const { return server_ != nullptr; }
  std::string address() const override { return bound_.ToString(); }

  grpc::Status Configure(grpc::ServerContext* context, const pb::Configuration* request,
                         pb::Observation* response) override {
    absl::Status status = credentials_.Require(*context, bound_, kOperatorIdentity, "configure an agent");
    if (status.ok()) status = syncs_.Configure(*request);
    if (status.ok()) *response = syncs_.Observe();
    return ToGrpc(status);
  }

  grpc::Status Observe(grpc::ServerContext* context, const pb::ObserveRequest*,
                       pb::Observation* response) override {
    const absl::Status status = credentials_.Require(*context, bound_, kOperatorIdentity, "observe an agent");
    if (status.ok()) *response = syncs_.Observe();
    return ToGrpc(status);
  }

  grpc::Status Attend(grpc::ServerContext* context, EventStream* stream) override {
    return ToGrpc(ServeNode(*context, *stream));
  }

  grpc::Status Read(grpc::ServerContext* context, const pb::PieceQuery* query,
                    grpc::ServerWriter<pb::PieceBatch>* writer) override {
    return WithNode(*context, query->sync(), [&](node::Node& node, const Wait& wait) {
      if (query->get().buffer_bytes() != 0) return Unavailable("a device buffer needs an NCCL link.");
      return node.Read(*query, nullptr, wait, [&](pb::PieceBatch&& batch, const DeviceBuffer&) {
        if (context->IsCancelled()) return transport::ReceiverGone();
        node.stats().Meter("sent", batch);
        return writer->Write(batch) ? absl::OkStatus() : transport::ReceiverGone();
      });
    });
  }

  grpc::Status Pair(grpc::ServerContext* context, const pb::PairRequest* request,
                    grpc::ServerWriter<pb::Pairing>* writer) override {
    return WithNode(*context, request->sync(), [&](node::Node& node, const Wait& wait) {
      const transport::Caller caller{
          .there = [&] { return !context->IsCancelled(); },
          .answer = [&](const pb::Pairing& pairing) { return writer->Write(pairing); }};
      return node.nccl().Pair(*request, caller, transport::NcclPatience(node.spec()->timeout), wait);
    });
  }

  grpc::Status Carry(grpc::ServerContext* context,
                     grpc::ServerReaderWriter<pb::Announcement, pb::Ask>* stream) override {
    pb::Ask ask;
    if (!stream->Read(&ask)) return ToGrpc(transport::ReceiverGone());
    return WithNode(*context, ask.query().sync(), [&](node::Node& node, const Wait& wait) {
      pb::Ask ready;
      const transport::Caller caller{
          .announce = [&](const pb::Announcement& announcement) { return stream->Write(announcement); },
          .await_receive = [&] { return stream->Read(&ready); }};
      const auto meter = [&](const pb::PieceBatch& batch) { node.stats().Meter("sent", batch); };
      return node.nccl().Carry(ask, caller, node, meter, transport::NcclPatience(node.spec()->timeout), wait);
    });
  }

 private:
  absl::Status ServeNode(grpc::ServerContext& context, EventStream& stream) {
    RETURN_IF_ERROR(credentials_.Require(context, bound_, kAgentIdentity, "join a sync"));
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

  grpc::Status WithNode(const grpc::ServerContext& context, const std::string& sync,
                        const std::function<absl::Status(node::Node&, const Wait&)>& serve) {
    const absl::Status allowed = credentials_.Require(context, bound_, kAgentIdentity, "read weights");
    if (!allowed.ok()) return ToGrpc(allowed);
    const absl::StatusOr<std::shared_ptr<node::Node>> node = syncs_.FindNode(sync);
    if (!node.ok()) return ToGrpc(Unavailable(node.status().message()));
    return ToGrpc(serve(**node, {DeadlineOf(context), (*node)->closing()}));
  }

  HostPort bound_;
  const Credentials credentials_;
  Syncs& syncs_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Endpoint>> ServePeers(const HostPort& listen, const Credentials& credentials,
                                                     Syncs& syncs) {
  auto server = std::make_unique<PeerServer>(listen, credentials, syncs);
  if (!server->started()) return CannotListen(listen, "--listen");
  return server;
}

}  // namespace weightsync::server
