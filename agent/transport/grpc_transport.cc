#include "agent/transport/grpc_transport.h"

#include <map>

#include "agent.grpc.pb.h"
#include "common/rpc.h"
#include "common/status.h"

namespace weightsync::transport {
namespace {

// One RPC, which ends when its wait does.
struct Rpc {
  Rpc(const std::string& address, const Wait& wait)
      : address(address),
        interrupt(wait.interrupt),
        watch(wait.interrupt, [this](const absl::Status&) { context.TryCancel(); }) {
    SetDeadline(context, wait.deadline);
  }

  absl::Status Result(const grpc::Status& status) const {
    RETURN_IF_ERROR(interrupt.status());
    return FromGrpc(status, address);
  }

  template <typename Message, typename Reader>
  absl::Status Drain(Reader& reader, const std::function<absl::Status(Message&&)>& handler) {
    absl::Status handled;
    for (Message message; handled.ok() && reader.Read(&message); message = Message())
      handled = handler(std::move(message));
    if (!handled.ok()) context.TryCancel();
    handled.Update(Result(reader.Finish()));
    return handled;
  }

  const std::string& address;
  Interrupt& interrupt;
  grpc::ClientContext context;
  Interrupt::Watch watch;
};

class GrpcPeer final : public Remote {
 public:
  GrpcPeer(const std::string& address, const Credentials& credentials)
      : address_(address), dialer_(address, credentials) {}

  absl::Status Read(const pb::PieceQuery& query, Gpu*, const Wait& wait,
                    const BatchHandler& handler) override {
    return Call(wait, [&](Stub& stub, Rpc& rpc) {
      return rpc.Drain<pb::PieceBatch>(*stub.Read(&rpc.context, query), [&](pb::PieceBatch&& batch) {
        return handler(std::move(batch), nullptr);
      });
    });
  }

  absl::Status Pair(const pb::PairRequest& request, const Wait& wait,
                    const std::function<void(const pb::Pairing&)>& handler) override {
    return Call(wait, [&](Stub& stub, Rpc& rpc) {
      return rpc.Drain<pb::Pairing>(*stub.Pair(&rpc.context, request), [&](pb::Pairing&& pairing) {
        handler(pairing);
        return absl::OkStatus();
      });
    });
  }

  absl::Status Carry(const pb::Ask& ask, const Wait& wait, const AnnouncementHandler& handler) override {
    return Call(wait, [&](Stub& stub, Rpc& rpc) {
      const auto stream = stub.Carry(&rpc.context);
      stream->Write(ask);  // If it fails, so does the first read.
      const Ready ready = [&] { return stream->Write(pb::Ask()); };
      return rpc.Drain<pb::Announcement>(
          *stream, [&](pb::Announcement&& announcement) { return handler(std::move(announcement), ready); });
    });
  }

  absl::Status Attend(Queue<pb::Event>& events, const std::function<void(pb::Directive&&)>& handler,
                      Interrupt& interrupt) {
    absl::Status ended = Call({Time::max(), interrupt}, [&](Stub& stub, Rpc& rpc) {
      const auto stream = stub.Attend(&rpc.context);
      // A write fails only once the stream has ended, and cancelling then would hide the reason.
      absl::Status status = Converse<pb::Directive>(*stream, events, handler, [] {});
      if (!status.ok()) rpc.context.TryCancel();
      status.Update(rpc.Result(stream->Finish()));
      return status;
    });
    events.Close();
    RETURN_IF_ERROR(ended);
    return Unavailable("the agent at ", address_, " closed the connection.");
  }

 private:
  using Stub = pb::Agent::Stub;

  absl::Status Call(const Wait& wait, const std::function<absl::Status(Stub&, Rpc&)>& call) {
    RETURN_IF_ERROR(wait.interrupt.status());
    ASSIGN_OR_RETURN(const std::shared_ptr<grpc::Channel> channel, dialer_.Channel());
    Stub stub(channel);
    Rpc rpc(address_, wait);
    return call(stub, rpc);
  }

  const std::string address_;
  Dialer dialer_;
};

class GrpcTransport final : public Transport {
 public:
  explicit GrpcTransport(Credentials credentials) : credentials_(std::move(credentials)) {}

  std::shared_ptr<Remote> Dial(const std::string& address) override { return Peer(address); }

  absl::Status Attend(const std::string& address, Queue<pb::Event>& events,
                      const std::function<void(pb::Directive&&)>& handler, Interrupt& interrupt) override {
    return Peer(address)->Attend(events, handler, interrupt);
  }

 private:
  // A connection is shared, and lasts while anything uses it.
  std::shared_ptr<GrpcPeer> Peer(const std::string& address) {
    absl::MutexLock lock(&mutex_);
    std::erase_if(peers_, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<GrpcPeer> peer = peers_[address].lock();
    if (peer == nullptr) peers_[address] = peer = std::make_shared<GrpcPeer>(address, credentials_);
    return peer;
  }

  const Credentials credentials_;
  absl::Mutex mutex_;
  std::map<std::string, std::weak_ptr<GrpcPeer>> peers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<Transport> CreateGrpcTransport(const Credentials& credentials) {
  return std::make_unique<GrpcTransport>(credentials);
}

}  // namespace weightsync::transport
