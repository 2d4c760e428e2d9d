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
bool MayFollow(const pb::PieceBatch& old, const pb::PieceBatch&) { return old.version() != 0; }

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

void Damage(pb::PieceBatch& batch) {
  for (pb::Delivery& delivery : *batch.mutable_deliveries()) {
    for (std::string& frame : *delivery.mutable_frames()) {
      if (Dice().OneIn(6)) Dice().Pick(frame) ^= static_cast<char>(1 << Dice().Below(8));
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
  for (const pb::Delivery& delivery : batch.deliveries()) frames += transport::SplitFrames(delivery).size();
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

class RemoteDouble final : public transport::Remote {
 public:
  RemoteDouble(Cluster& cluster, const Agent& caller, std::string address)
      : cluster_(cluster), caller_(caller), address_(std::move(address)) {}

  absl::Status Read(const pb::PieceQuery& query, Gpu*, const Wait& wait,
                    const BatchHandler& handler) override {
    if (tracing) Note("asks ", address_, " ", Brief(query));
    const auto serve = [&network = cluster_.network(), query, deadline = wait.deadline](
                           Agent& agent, Line& up, StreamDouble<pb::PieceBatch>& down) {
      const absl::StatusOr<std::shared_ptr<node::Node>> node = agent.syncs().FindNode(query.sync());
      RETURN_IF_ERROR(node.status());
      Repeater<pb::PieceBatch> out(network, down);
      return (*node)->Read(query, nullptr, {deadline, (*node)->closing()},
                           [&](pb::PieceBatch&& batch, const DeviceBuffer&) {
                             if (up.ended()) return transport::ReceiverGone();
                             if (Now() < network.weather().damage) Damage(batch);
                             out.Send(std::move(batch));
                             return absl::OkStatus();
                           });
    };
    return Rpc<pb::PieceBatch>(cluster_, caller_, address_, wait, serve).Drain([&](pb::PieceBatch&& batch) {
      if (tracing && !transport::IsIdle(batch)) Note("hears from ", address_, " ", Brief(batch));
      for (const pb::Delivery& delivery : batch.deliveries()) {
        Reach(ReachedByFrames(query), !delivery.frames().empty());
        Reach(kDeferredPiece, delivery.has_target());
      }
      return handler(std::move(batch), nullptr);
    });
  }

  absl::Status Pair(const pb::PairRequest&, const Wait&,
                    const std::function<void(const pb::Pairing&)>&) override {
    Fail("a node with no GPU asked for an NCCL link.");
  }
  absl::Status Carry(const pb::Ask&, const Wait&, const AnnouncementHandler&) override {
    Fail("a node with no GPU used an NCCL link.");
  }

 private:
  Cluster& cluster_;
  const Agent& caller_;
  const std::string address_;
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

std::shared_ptr<transport::Remote> TransportDouble::Dial(const std::string& address) {
  return std::make_shared<RemoteDouble>(cluster_, agent_, address);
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
