#include "agent/server/peer_server.h"

#include "agent.grpc.pb.h"
#include "agent/server/syncs.h"
#include "agent/transport/grpc_caller.h"
#include "common/log.h"
#include "common/protocol.h"
#include "common/rpc.h"

namespace weightsync {
namespace {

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
    absl::Status status = credentials_.Require(*context, kOperatorIdentity, "configure an agent");
    if (status.ok()) status = syncs_.Configure(*request);
    if (status.ok()) *response = syncs_.Observe();
    return ToGrpc(status);
  }

  grpc::Status Observe(grpc::ServerContext* context, const pb::ObserveRequest*,
                       pb::Observation* response) override {
    const absl::Status status = credentials_.Require(*context, kOperatorIdentity, "observe an agent");
    if (status.ok()) *response = syncs_.Observe();
    return ToGrpc(status);
  }

  grpc::Status Attend(grpc::ServerContext* context,
                      grpc::ServerReaderWriter<pb::Directive, pb::Event>* stream) override {
    if (const absl::Status status = credentials_.Require(*context, kAgentIdentity, "join a sync");
        !status.ok())
      return ToGrpc(status);
    pb::Event first;
    if (!stream->Read(&first) || !first.has_hello())
      return ToGrpc(Unavailable("a link must begin with a hello."));
    if (first.hello().protocol() != kProtocol) {
      return ToGrpc(Unavailable("it speaks protocol ", kProtocol, ", and this node speaks ",
                                first.hello().protocol(), "."));
    }
    const auto found = syncs_.FindCoordinator(first.hello().sync());
    if (!found.ok()) return ToGrpc(found.status());
    CoordinatorHost& coordinator = **found;
    Queue<pb::Directive> directives;
    const LinkId link = coordinator.Attach(first.hello(), directives);
    Converse<pb::Event>(
        *stream, directives, [&](pb::Event&& event) { coordinator.Handle(link, event); },
        [&] { context->TryCancel(); });
    coordinator.Detach(link);
    LogSparingly(Level::kInfo, "a node's link has ended",
                 {{"sync", first.hello().sync()}, {"node", first.hello().node()}});
    return grpc::Status::OK;
  }

  grpc::Status Describe(grpc::ServerContext* context, const pb::DescribeRequest* request,
                        pb::Description* response) override {
    return WithNode(*context, request->sync(), [&](Node& node, const Wait& wait) {
      absl::StatusOr<pb::Description> description = node.supplier().Describe(*request, wait);
      if (description.ok()) response->Swap(&*description);
      return description.status();
    });
  }

  grpc::Status Fetch(grpc::ServerContext* context, const pb::FetchRequest* request,
                     grpc::ServerWriter<pb::Parcel>* writer) override {
    return WithNode(*context, request->sync(), [&](Node& node, const Wait& wait) {
      if (request->cargo_bytes() != 0) return Unavailable("a cargo needs an NCCL link.");
      return node.supplier().Fetch(*request, nullptr, wait, Sender(node, *context, *writer));
    });
  }

  grpc::Status Feed(grpc::ServerContext* context, const pb::FeedRequest* request,
                    grpc::ServerWriter<pb::Parcel>* writer) override {
    return WithNode(*context, request->sync(), [&](Node& node, const Wait& wait) {
      return node.supplier().Feed(*request, wait, Sender(node, *context, *writer));
    });
  }

  grpc::Status Pair(grpc::ServerContext* context, const pb::PairRequest* request,
                    grpc::ServerWriter<pb::Pairing>* writer) override {
    return WithNode(*context, request->sync(), [&](Node& node, const Wait& wait) {
      return node.nccl().Pair(*request, PairCaller(*context, *writer), NcclPatience(node.spec()->timeout),
                              wait);
    });
  }

  grpc::Status Carry(grpc::ServerContext* context,
                     grpc::ServerReaderWriter<pb::Announcement, pb::Ask>* stream) override {
    pb::Ask ask;
    if (!stream->Read(&ask)) return ToGrpc(ReceiverGone());
    return WithNode(*context, ask.sync(), [&](Node& node, const Wait& wait) {
      return node.nccl().Carry(
          ask, CarryCaller(*context, *stream), node.supplier(),
          [&](const pb::Parcel& parcel) { node.stats().Meter("sent", parcel); },
          NcclPatience(node.spec()->timeout), wait);
    });
  }

 private:
  grpc::Status WithNode(const grpc::ServerContext& context, const std::string& sync,
                        const std::function<absl::Status(Node&, const Wait&)>& serve) {
    if (const absl::Status status = credentials_.Require(context, kAgentIdentity, "read weights");
        !status.ok())
      return ToGrpc(status);
    const absl::StatusOr<std::shared_ptr<Node>> node = syncs_.FindNode(sync);
    if (!node.ok()) return ToGrpc(Unavailable(node.status().message()));
    return ToGrpc(serve(**node, {DeadlineOf(context), (*node)->closing()}));
  }

  static ParcelHandler Sender(Node& node, const grpc::ServerContext& context,
                              grpc::ServerWriter<pb::Parcel>& writer) {
    return [&](pb::Parcel&& parcel, const Cargo&) {
      if (context.IsCancelled()) return ReceiverGone();
      node.stats().Meter("sent", parcel);
      return writer.Write(parcel) ? absl::OkStatus() : ReceiverGone();
    };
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

}  // namespace weightsync
