#include "tests/simulation/transport_double.h"

#include <thread>

#include "common/status.h"
#include "tests/simulation/cluster.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

// A stream delivers each message once. What comes twice in earnest is sent again on a new one, or is left
// from an earlier call, and these stand for both.
bool MayFollow(const pb::Event& old, const pb::Event& next) {
  return !old.has_call() && old.member() == next.member() && 0 < old.sequence() &&
         old.sequence() < next.sequence();
}
bool MayFollow(const pb::Directive& old, const pb::Directive& next) {
  return old.member() == next.member() && 0 < old.sequence() && old.sequence() < next.sequence();
}
struct WireBatch {
  pb::PieceBatch batch;
  std::string frames;
};
bool MayFollow(const WireBatch& old, const WireBatch&) { return old.batch.version() != 0; }

// Sends a stream's messages and, in bad weather, some earlier ones again.
template <typename Message>
class Repeater {
 public:
  Repeater(NetworkDouble& network, StreamDouble<Message>& stream) : network_(network), stream_(stream) {}

  void Send(Message message) {
    if (Now() >= network_.weather().duplicates) return stream_.Send(std::move(message));
    stream_.Send(message);
    for (const Message& old : past_) {
      if (!MayFollow(old, message) || !Dice().OneIn(4)) continue;
      Reach(kDuplicate);
      stream_.Send(old);
    }
    past_.push_back(std::move(message));
    if (past_.size() > kRemembered) past_.pop_front();
  }

 private:
  static constexpr size_t kRemembered = 16;

  NetworkDouble& network_;
  StreamDouble<Message>& stream_;
  std::deque<Message> past_;
};

void Damage(WireBatch& sent) {
  for (const pb::Delivery& delivery : sent.batch.deliveries()) {
    uint32_t offset = delivery.offset();
    for (const uint32_t size : delivery.sizes()) {
      if (Dice().OneIn(6))
        sent.frames.at(offset + Dice().Below(size)) ^= static_cast<char>(1 << Dice().Below(8));
      offset += size;
    }
  }
}

std::string Brief(const pb::PieceQuery& query) {
  return absl::StrCat("as a ", pb::PieceQuery::Role_Name(query.role()), " for ",
                      query.has_describe() ? "the fingerprints of"
                      : query.has_watch()  ? "the changes after"
                                           : absl::StrCat(query.get().known_size(), " pieces of"),
                      " version ", query.version());
}

std::string Brief(const pb::PieceBatch& batch) {
  size_t frames = 0;
  for (const pb::Delivery& delivery : batch.deliveries()) frames += delivery.sizes_size();
  return absl::StrCat("of ", frames, " frames and ", batch.manifests_size(), " manifests",
                      batch.version() == 0 ? "" : absl::StrCat(" of version ", batch.version()),
                      batch.closed() ? ", which is closed" : "");
}

Reached ReachedByFrames(const pb::PieceQuery& query) {
  if (query.role() == pb::PieceQuery::HOLDER) return kPieceFromHolder;
  if (query.role() == pb::PieceQuery::RELAY) return query.has_watch() ? kRelayedWatch : kRelayedPiece;
  return query.has_watch() ? kWatchedPiece : kFetchedPiece;
}

// One call of another agent. Its server's part runs there, once the request has arrived.
template <typename Reply>
class Rpc {
 public:
  using Server = std::function<absl::Status(Agent&, StreamDouble<pb::Event>& up, StreamDouble<Reply>& down)>;

  Rpc(Cluster& cluster, const Agent& caller, const std::string& address, const Wait& wait, Server serve)
      : address_(address),
        wait_(wait),
        up_(cluster.network().Open<StreamDouble<pb::Event>>(caller.node(), Cluster::NodeAt(address))),
        down_(cluster.network().Open<StreamDouble<Reply>>(up_->to(), up_->from())) {
    if (caller.killed()) {
      down_->Break(absl::CancelledError());
      return;
    }
    cluster.Visit(
        up_->to(), cluster.network().Arrival(up_->from(), up_->to()),
        [up = up_, down = down_, serve = std::move(serve)](Agent* agent) {
          down->End(agent != nullptr ? serve(*agent, *up, *down) : Unavailable("nothing listens there."));
        });
  }
  ~Rpc() { up_->End(absl::CancelledError()); }

  StreamDouble<pb::Event>& up() { return *up_; }

  absl::Status Drain(const std::function<absl::Status(Reply&&)>& handler) {
    const Interrupt::Watch watch(wait_.interrupt, [this](const absl::Status& cause) { down_->Break(cause); });
    while (std::optional<Reply> reply = down_->Receive(wait_.deadline))
      RETURN_IF_ERROR(handler(*std::move(reply)));
    RETURN_IF_ERROR(wait_.interrupt.status());
    if (!down_->ended()) return Timeout("the agent at ", address_, " did not answer within the timeout.");
    if (down_->status().ok()) return absl::OkStatus();
    return Unavailable("the agent at ", address_, " is unavailable: ", down_->status().message());
  }

 private:
  const std::string& address_;
  const Wait wait_;
  const std::shared_ptr<StreamDouble<pb::Event>> up_;
  const std::shared_ptr<StreamDouble<Reply>> down_;
};

class RemoteDouble final : public transport::Peer {
 public:
  RemoteDouble(Cluster& cluster, const Agent& caller, std::string address)
      : cluster_(cluster), caller_(caller), address_(std::move(address)) {}

  absl::Status Read(const pb::PieceQuery& query, Gpu*, const Wait& wait,
                    const BatchHandler& handler) override {
    if (tracing) Note("asks ", address_, " ", Brief(query));
    const auto serve = [&network = cluster_.network(), query, deadline = wait.deadline](
                           Agent& agent, Line& up, StreamDouble<WireBatch>& down) {
      const absl::StatusOr<std::shared_ptr<node::Node>> node = agent.syncs().FindNode(query.sync());
      RETURN_IF_ERROR(node.status());
      Repeater<WireBatch> out(network, down);
      return (*node)->Read(query, nullptr, {deadline, (*node)->closing()},
                           [&](pb::PieceBatch&& batch, const Payload& payload) {
                             if (up.ended()) return transport::ReceiverGone();
                             WireBatch sent{std::move(batch),
                                            {reinterpret_cast<const char*>(payload.host.get()),
                                             static_cast<size_t>(payload.host_bytes)}};
                             if (Now() < network.weather().damage) Damage(sent);
                             out.Send(std::move(sent));
                             return absl::OkStatus();
                           });
    };
    return Rpc<WireBatch>(cluster_, caller_, address_, wait, serve).Drain([&](WireBatch&& came) {
      pb::PieceBatch& batch = came.batch;
      if (tracing && !transport::IsIdle(batch)) Note("hears from ", address_, " ", Brief(batch));
      for (const pb::Delivery& delivery : batch.deliveries()) {
        Reach(ReachedByFrames(query), !delivery.sizes().empty());
        Reach(kDeferredPiece, delivery.has_target());
      }
      const Payload payload{transport::HeapBuffer(std::ssize(came.frames)), std::ssize(came.frames)};
      std::ranges::copy(std::as_bytes(std::span(came.frames)), payload.host.get());
      return handler(std::move(batch), payload);
    });
  }

 private:
  Cluster& cluster_;
  const Agent& caller_;
  const std::string address_;
};

class DialerDouble final : public transport::Network {
 public:
  DialerDouble(Cluster& cluster, const Agent& caller) : cluster_(cluster), caller_(caller) {}

  std::shared_ptr<transport::Peer> Dial(const std::string& address) override {
    return std::make_shared<RemoteDouble>(cluster_, caller_, address);
  }

 private:
  Cluster& cluster_;
  const Agent& caller_;
};

// The judge must see each event and directive in the coordinator's own order. So these two threads are not
// preempted, and all directives are sent before the next event is handled.
absl::Status ServeAttend(Cluster& cluster, Agent& agent, StreamDouble<pb::Event>& up,
                         StreamDouble<pb::Directive>& down) {
  Scheduler::current()->running()->preemptible = false;
  const std::optional<pb::Event> first = up.Receive();
  if (!first) return up.status();
  const auto found = agent.syncs().FindCoordinator(first->hello().sync());
  RETURN_IF_ERROR(found.status());
  server::CoordinatorHost& coordinator = **found;
  CoordinatorJudge& judge = agent.JudgeOf(*found);

  Queue<pb::Directive> directives;
  Repeater<pb::Directive> out(cluster.network(), down);
  int number = 0;
  const auto send_until = [&](Time deadline) {
    while (std::optional<pb::Directive> directive = directives.Pop(deadline)) {
      judge.OnDirective(number, *directive);
      out.Send(*std::move(directive));
    }
  };
  number = judge.OnAttach(first->hello(), [&] { send_until(Time()); });
  const coordinator::ConnectionId connection = coordinator.Attach(first->hello(), directives);
  const std::jthread writer([&] {
    Scheduler::current()->running()->preemptible = false;
    send_until(Time::max());
    up.Break(absl::CancelledError());
  });
  while (const std::optional<pb::Event> event = up.Receive()) {
    judge.OnEvent(number, *event);
    coordinator.Handle(connection, *event);
  }
  judge.OnDetach(number);
  directives.Close();
  coordinator.Detach(connection);
  return Unavailable("it closed the connection.");
}

}  // namespace

std::unique_ptr<transport::Network> TransportDouble::Join(const std::shared_ptr<transport::SyncContext>&,
                                                          transport::Network::NcclNote) {
  return std::make_unique<DialerDouble>(cluster_, agent_);
}

absl::Status TransportDouble::Attend(const std::string& address, Queue<pb::Event>& events,
                                     const std::function<void(pb::Directive&&)>& handler,
                                     Interrupt& interrupt) {
  Rpc<pb::Directive> rpc(cluster_, agent_, address, {Time::max(), interrupt},
                         std::bind_front(ServeAttend, std::ref(cluster_)));
  const std::jthread writer([&] {
    Repeater<pb::Event> out(cluster_.network(), rpc.up());
    while (std::optional<pb::Event> event = events.Pop()) out.Send(*std::move(event));
  });
  absl::Status ended = rpc.Drain([&](pb::Directive&& directive) {
    if (directive.has_committed()) agent_.set_commit_seen(directive.committed());
    handler(std::move(directive));
    return absl::OkStatus();
  });
  events.Close();
  return ended;
}

}  // namespace weightsync::simulation
