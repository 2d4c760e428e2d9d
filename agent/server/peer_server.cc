#include "agent/server/peer_server.h"

#include "agent.grpc.pb.h"
#include "agent/server/syncs.h"
#include "agent/transport/grpc_caller.h"
#include "agent/transport/parcel_slices.h"
#include "common/log.h"
#include "common/on_arena.h"
#include "common/protocol.h"
#include "common/rpc.h"

namespace weightsync {
namespace {

// Their places in agent.proto.
constexpr int kDescribeMethod = 3;
constexpr int kFetchMethod = 4;
constexpr int kFeedMethod = 5;

absl::Status ServeFetch(Supplier& supplier, const pb::FetchRequest& request, const Wait& wait,
                        const ParcelHandler& send) {
  return request.cargo_bytes() == 0 ? supplier.Fetch(request, nullptr, wait, send)
                                    : Unavailable("a cargo needs an NCCL link.");
}

absl::Status ServeChanges(Supplier& supplier, const pb::FeedRequest& request, const Wait& wait,
                          const ParcelHandler& send) {
  return supplier.Feed(request, wait, send);
}

class PeerServer final : public Endpoint, public pb::Agent::Service {
 public:
  PeerServer(HostPort listen, Credentials credentials, Syncs& syncs)
      : bound_(std::move(listen)), credentials_(std::move(credentials)), syncs_(syncs) {
    ServeDescribe();
    StreamParcels(kFetchMethod, ServeFetch);
    StreamParcels(kFeedMethod, ServeChanges);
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

  grpc::Status Attend(grpc::ServerContext* context,
                      grpc::ServerReaderWriter<pb::Directive, pb::Event>* stream) override {
    if (const absl::Status status = credentials_.Require(*context, bound_, kAgentIdentity, "join a sync");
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
    const absl::Status status = Converse<pb::Event>(
        *stream, directives, [&](pb::Event&& event) { coordinator.Handle(link, event); },
        [&] { context->TryCancel(); });
    coordinator.Detach(link);
    LogSparingly(Level::kInfo, "a node's link has ended",
                 {{"sync", first.hello().sync()}, {"node", first.hello().node()}});
    return ToGrpc(status);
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
    if (const absl::Status status = credentials_.Require(context, bound_, kAgentIdentity, "read weights");
        !status.ok())
      return ToGrpc(status);
    const absl::StatusOr<std::shared_ptr<Node>> node = syncs_.FindNode(sync);
    if (!node.ok()) return ToGrpc(Unavailable(node.status().message()));
    return ToGrpc(serve(**node, {DeadlineOf(context), (*node)->closing()}));
  }

  // The generated code would parse the request on the heap.
  void ServeDescribe() {
    using Stream = grpc::ServerUnaryStreamer<pb::DescribeRequest, pb::Description>;
    const auto handler = [this](grpc::ServerContext* context, Stream* stream) {
      OnArena<pb::DescribeRequest> request;
      if (!stream->Read(&*request)) return ToGrpc(ReceiverGone());
      return WithNode(*context, request->sync(), [&](Node& node, const Wait& wait) {
        const absl::StatusOr<pb::Description> description = node.supplier().Describe(*request, wait);
        return !description.ok() || stream->Write(*description) ? description.status() : ReceiverGone();
      });
    };
    MarkMethodStreamed(
        kDescribeMethod,
        new grpc::internal::StreamedUnaryHandler<pb::DescribeRequest, pb::Description>(handler));
  }

  // Serves the method with a stream of parcels. The generated code would copy each one to serialize it.
  template <typename Request>
  void StreamParcels(int method,
                     absl::Status (*serve)(Supplier&, const Request&, const Wait&, const ParcelHandler&)) {
    using Stream = grpc::ServerSplitStreamer<Request, grpc::ByteBuffer>;
    const auto handler = [this, serve](grpc::ServerContext* context, Stream* stream) {
      OnArena<Request> request;
      if (!stream->Read(&*request)) return ToGrpc(ReceiverGone());
      return WithNode(*context, request->sync(), [&](Node& node, const Wait& wait) {
        return serve(node.supplier(), *request, wait, [&](pb::Parcel&& parcel, const Cargo&) {
          if (context->IsCancelled()) return ReceiverGone();
          node.stats().Meter("sent", parcel);
          return stream->Write(Slices(std::move(parcel))) ? absl::OkStatus() : ReceiverGone();
        });
      });
    };
    MarkMethodStreamed(method,
                       new grpc::internal::SplitServerStreamingHandler<Request, grpc::ByteBuffer>(handler));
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
