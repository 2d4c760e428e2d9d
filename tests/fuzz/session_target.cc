// Sessions and TCP's slices. An input is what one end hears: a letter for that end, the length of its
// session's bytes, those bytes, and then those of its link's one connection.

#include "agent/transport/download.h"
#include "agent/transport/sender_session.h"
#include "agent/transport/tcp/slice.h"
#include "agent/transport/tcp/tcp.h"
#include "common/protocol.h"
#include "common/status.h"
#include "tcp.pb.h"
#include "tests/fuzz/target.h"

namespace weightsync::fuzz {
namespace {

using transport::Connection, transport::Download, transport::Link, transport::Outcome,
    transport::QueriedPieces, transport::QueryThreads, transport::Reactor, transport::ReceiverGone,
    transport::ReceiverSession, transport::SenderSession, transport::Service, transport::Slice,
    transport::StreamGroup, transport::SyncContext, transport::TcpLinks;

// In the place of a reactor's thread.
using Tasks = Queue<std::function<void()>>;

bool RunTasks(Tasks& tasks) {
  bool ran = false;
  for (; const std::optional<std::function<void()>> task = tasks.Pop(Time()); ran = true) (*task)();
  return ran;
}

// It has a script to be read, and falls silent at its end. What is written to it is dropped.
class ConnectionDouble final : public Connection, public std::enable_shared_from_this<ConnectionDouble> {
 public:
  ConnectionDouble(Tasks& tasks, std::string_view script) : tasks_(tasks), script_(script) {}

  void Write(std::string, std::span<const std::byte>, Done done) override {
    if (done) Post([self = shared_from_this(), done] { done(self->status_); });
  }
  void Read(std::span<std::byte> into, Done done) override {
    Post([self = shared_from_this(), into, done] {
      REQUIRE(self->starved_ == nullptr);
      if (!self->status_.ok()) return done(self->status_);
      if (into.size() > self->script_.size()) return void(self->starved_ = done);
      self->script_.remove_prefix(self->script_.copy(reinterpret_cast<char*>(into.data()), into.size()));
      done(absl::OkStatus());
    });
  }
  void Post(std::function<void()> task) override { tasks_.Push(std::move(task)); }
  void Close(const absl::Status& cause) override {
    REQUIRE(!cause.ok());
    Post([self = shared_from_this(), cause] {
      self->status_.Update(cause);
      if (self->starved_ != nullptr) std::exchange(self->starved_, nullptr)(self->status_);
    });
  }
  void CloseAt(Time deadline, const absl::Status&) override { refused_ = deadline != Time::max(); }
  HostPort local() const override { return {}; }

  bool finished() const { return script_.empty() && status_.ok(); }
  bool refused() const { return refused_; }

 private:
  Tasks& tasks_;
  std::string_view script_;
  absl::Status status_;
  Done starved_;
  std::atomic<bool> refused_ = false;
};

struct SessionRig {
  SessionRig(std::string_view said, std::string_view slices)
      : session(std::make_shared<ConnectionDouble>(tasks, said)),
        data(std::make_shared<ConnectionDouble>(tasks, slices)) {
    sync->backends.push_back(tcp.CreateBackend());
  }
  ~SessionRig() {
    session->Close(ReceiverGone());
    data->Close(ReceiverGone());
    RunTasks(tasks);
    REQUIRE(sync.use_count() == 1);
  }

  bool Receive() {
    const pb::PieceQuery query;
    Download download(ReceiverSession::Open(session, sync->Find(pb::HOST), {Link::End::kReceiver, sync}),
                      query, Time::max(), std::make_shared<StreamGroup>());
    bool handled = true;
    const auto take = [&](pb::PieceBatch&& batch, const Payload& payload) {
      for (const pb::Delivery& delivery : batch.deliveries()) {
        for (const std::string_view frame : FramesOf(delivery, payload))
          delta::CheckFrame(frame).IgnoreError();
      }
      return handled = true, absl::OkStatus();
    };
    while (RunTasks(tasks) || std::exchange(handled, false)) {
      if (const std::optional<Outcome> ended = download.Poll(take))
        return ended->status.ok() && data->finished();
    }
    return false;
  }

  bool Send() {
    const auto read = [](const pb::PieceQuery& query, Gpu*, const Wait&, const BatchHandler&) {
      REQUIRE(query.sync() == "sync");
      return QueriedPieces::Unpack(query).status();
    };
    const auto find = [&](const std::string& name) -> absl::StatusOr<Service> {
      if (name != "sync") return Unavailable("it has no such sync.");
      return Service{sync, read};
    };
    const auto threads = std::make_shared<QueryThreads>();
    SenderSession::Accept(session, absl::OkStatus(), find, threads);
    tcp.Join(data, absl::OkStatus());
    RunTasks(tasks);
    const bool sound = session->finished() && !session->refused();
    threads->Close();
    return sound;
  }

  Tasks tasks;
  memory::Ledger ledger{1 << 30};
  const std::shared_ptr<ConnectionDouble> session;
  const std::shared_ptr<ConnectionDouble> data;
  // Only its first connection has the script.
  TcpLinks tcp{{[this, dialled = false](const Reactor::Route&) mutable {
                  return std::exchange(dialled, true) ? std::make_shared<ConnectionDouble>(tasks, "") : data;
                },
                {},
                1}};
  const std::shared_ptr<SyncContext> sync = std::make_shared<SyncContext>(Account{ledger, "sync"}, true);
};

bool RunSession(std::string_view input) {
  constexpr size_t kPrefix = 2;
  if (input.size() < kPrefix || static_cast<uint8_t>(input[1]) > input.size() - kPrefix) return false;
  const size_t said = static_cast<uint8_t>(input[1]);
  SessionRig rig(input.substr(kPrefix, said), input.substr(kPrefix + said));
  return input[0] == 'S' ? rig.Send() : rig.Receive();
}

std::string OnWire(const google::protobuf::MessageLite& message) {
  const auto length = static_cast<uint32_t>(message.ByteSizeLong());
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + message.SerializeAsString();
}

std::vector<std::string> SessionSeeds() {
  pb::TcpOffer offer;
  offer.set_key("key");
  pb::ToReceiver message;
  message.set_note(offer.SerializeAsString());
  std::string said = OnWire(message);
  message.mutable_heartbeat();
  said += OnWire(message);
  std::string slices = OnWire(pb::TcpWelcome());
  for (uint64_t move = 0; move < 3; ++move) {
    const std::byte elements[9] = {};
    const std::string frame =
        delta::EncodeWhole({move, 0, 1}, ConstView::Dense(elements, 1, {std::ssize(elements)}));
    message.mutable_batch()->add_deliveries()->add_sizes(frame.size());
    message.set_host_bytes(frame.size());
    said += OnWire(message);
    const Slice slice = Slice::Of(move, std::ssize(frame), 0);
    slices += std::string(reinterpret_cast<const char*>(&slice), sizeof(slice)) + frame;
  }
  message.Clear();
  message.mutable_ending();
  said += OnWire(message);

  pb::SessionHello hello;
  hello.set_protocol(kProtocol);
  hello.set_sync("sync");
  pb::ToSender ask;
  ask.mutable_query()->set_sync("sync");
  ask.mutable_query()->mutable_describe();
  const std::string asked = OnWire(hello) + OnWire(ask);
  return {std::string{'R', static_cast<char>(said.size())} + said + slices,
          std::string{'S', static_cast<char>(asked.size())} + asked};
}

}  // namespace

const Target kSession = {RunSession, SessionSeeds, nullptr};

}  // namespace weightsync::fuzz
