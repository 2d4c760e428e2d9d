// The window protocol. An input is all that a client writes to its socket. It goes through a real Channel,
// and each message goes on to what takes it in the agent: admission, the coordinator, the planner, the
// checker's inventory and the pump. Each join is taken for another rank, so that one input can form a sync.

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/stubs/logging.h>
#include <sys/socket.h>

#include "agent/audit/inventory.h"
#include "agent/coordinator/admission.h"
#include "agent/coordinator/roster.h"
#include "agent/plan/replica_plan.h"
#include "agent/window/channel.h"
#include "tests/fuzz/framing.h"
#include "tests/fuzz/message_mutator.h"
#include "tests/fuzz/pump_rig.h"
#include "tests/fuzz/window_seeds.h"

namespace weightsync::fuzz {
namespace {

// An input must fit the socket's buffer, since nothing reads while it is written.
constexpr size_t kMostInputBytes = 64 << 10;
// A plan grows with the model, and a few bytes can describe a terabyte.
constexpr int64_t kMostPlannedBytes = 16 << 20;

// Protobuf writes a string that is not UTF-8, and the agent that reads it then drops the connection.
template <typename Message>
void CheckReadable(const Message& message) {
  REQUIRE(Message().ParseFromString(message.SerializeAsString()));
}

// Equal messages give equal bytes only if the entries of their maps are sorted.
std::string SortedBytes(const pb::ToAgent& message) {
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream sink(&bytes);
    google::protobuf::io::CodedOutputStream stream(&sink);
    stream.SetSerializationDeterministic(true);
    message.SerializeToCodedStream(&stream);
  }
  return bytes;
}

// Only large messages are checked, so this puts a long name in front.
bool PassesWhenLarge(std::string_view bytes) {
  static std::string large = [] {
    pb::ToAgent message;
    message.mutable_join()->mutable_layout()->add_shards()->set_name(std::string(kMaxShards, 'a'));
    return message.SerializeAsString();
  }();
  static const size_t padding = large.size();
  large.resize(padding);
  return window::CheckMessageLimits(large.append(bytes)).ok();
}

// The check must read as far as the parser does, or the rest would escape it. It refuses any group.
void CheckLimitsReadAll(std::string_view bytes) {
  constexpr char kEmptyGroup[] = "\x7b\x7c";
  const bool stopped_short = PassesWhenLarge(std::string(bytes) + kEmptyGroup);
  pb::ToAgent message;
  if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return;
  message.DiscardUnknownFields();
  REQUIRE(!stopped_short && PassesWhenLarge(message.SerializeAsString()));
}

// What all later code takes for granted. Returns the bytes of the whole tensors, up to just past the most.
int64_t CheckLayout(const Layout& layout) {
  int64_t bytes = 0;
  for (const Shard& shard : layout.shards) {
    const size_t axes = shard.shape.size();
    REQUIRE(axes >= 1 && axes <= kMaxAxes && shard.box.offset.size() == axes &&
            shard.box.extent.size() == axes);
    for (size_t axis = 0; axis < axes; ++axis) {
      REQUIRE(shard.box.offset[axis] >= 0 && shard.box.extent[axis] >= 0);
      REQUIRE(shard.box.offset[axis] + shard.box.extent[axis] <= shard.shape[axis]);
    }
    REQUIRE(layout.shards.at(shard.view).box.extent == shard.box.extent);
    bytes = std::min(bytes + Product(shard.shape) * shard.dtype.width, kMostPlannedBytes + 1);
  }
  return bytes;
}

// A rank that is its own trainer and engine gets each element of each view of its memory once.
void CheckPlan(const Layout& layout, const Spec& spec) {
  const plan::Layouts layouts = {std::make_shared<Layout>(layout)};
  const absl::StatusOr<plan::TrainerPlan> trainer = plan::PlanTrainer(layouts, spec.exclude, spec.lora);
  const absl::StatusOr<plan::ReplicaPlan> replica =
      trainer.ok() ? plan::PlanReplica(*trainer, layouts) : trainer.status();
  if (!replica.ok()) return;
  const Layout held = plan::Concatenate(layout, replica->loader.InputOf(0));
  std::map<uint32_t, int64_t> written;
  replica->ForEachPiece(0, [&](const plan::ReplicaPlan::PlannedPiece& planned) {
    const Shard& shard = held.shards.at(planned.target.shard);
    const std::optional<Box> piece = Intersect(planned.block, shard.box);
    REQUIRE(piece && layout.shards.at(planned.holder.shard).box.Contains(planned.block));
    if (piece && !planned.target.twin) written[shard.view] += piece->elements();
  });
  for (const Shard& shard : held.shards) {
    if (trainer->index.contains(shard.name)) REQUIRE(written[shard.view] == shard.box.elements());
  }
}

// Each method says whether the message was accepted.
class Receivers {
 public:
  Receivers(const std::shared_ptr<window::Channel>& channel, int rank_socket) : pump_(channel, rank_socket) {
    coordinator_.Attach(kConnection, {}, now_);
  }

  bool Take(const pb::ToAgent& message) {
    if (message.has_join()) return Join(message.join());
    if (message.has_call()) return Call(message.call());
    if (message.has_ack()) return Acknowledge(message.ack());
    if (message.has_status()) return coordinator::TryLayout(coordinator_, message.status().trial()).ok();
    pb::Event event;
    if (message.has_check()) {
      REQUIRE(coordinator::CheckPatience(message.check(), spec_) >= Duration::zero());
      *event.mutable_check() = message.check();
    } else if (message.has_stop()) {
      event.mutable_cancel();
    } else {
      return message.has_hello();
    }
    Forward(event);
    return true;
  }

  // Lets every deadline pass.
  void End() {
    pump_.Shut();
    now_ += std::chrono::hours(1000);
    coordinator_.Advance(now_);
    CheckReadable(coordinator::Roster().Observe(coordinator_, now_, Time()));
    coordinator_.Detach(kConnection, now_);
  }

 private:
  static constexpr coordinator::ConnectionId kConnection = 1;

  // False if it is refused, or too large to go on with.
  bool Adopt(const pb::Layout& message) {
    absl::StatusOr<Layout> layout = plan::ParseLayout(message);
    REQUIRE(layout.ok() || absl::IsFailedPrecondition(layout.status()));
    if (!layout.ok() || CheckLayout(*layout) > kMostPlannedBytes) return false;
    CheckPlan(*layout, spec_);
    layout_ = *std::move(layout);
    return true;
  }

  bool Join(pb::Join join) {
    coordinator::CompleteJoin(spec_, join);
    if (!coordinator::CheckJoin(spec_, join).ok() || !Adopt(join.layout())) return false;
    ++member_;
    pb::Event event;
    *event.mutable_join() = std::move(join);
    Forward(event);
    return true;
  }

  bool Call(const pb::Call& call) {
    if (call.has_layout() && !Adopt(call.layout())) return false;
    pump_.BeginCall(layout_);
    ++sequence_;
    pb::Event event;
    *event.mutable_call() = call;
    Forward(event);
    return true;
  }

  bool Acknowledge(const pb::Ack& ack) {
    if (!pump_.Acknowledge(ack)) return false;
    if (!ack.has_inventory()) return true;
    const audit::Purpose purpose = ack.moved() ? audit::Purpose::kOffload : audit::Purpose::kCheckAll;
    const auto inventory =
        audit::SelectSubjects(ack.inventory(), {spec_, purpose, layout_.shards.size(), {}});
    if (!inventory.ok()) return false;
    for (const audit::Subject& subject : inventory->subjects)
      REQUIRE(ack.inventory().layout().shards().at(subject.number).name() == subject.shard().name);
    return true;
  }

  void Forward(pb::Event& event) {
    event.set_member(member_);
    event.set_sequence(sequence_);
    coordinator_.Handle(kConnection, event, now_);
  }

  const Spec spec_{.exclude = {"*.excluded"}, .lora = Spec::Lora::kAdapter};
  Time now_;
  coordinator::Coordinator coordinator_{
      spec_, 1, [](coordinator::ConnectionId, const pb::Directive& directive) { CheckReadable(directive); }};
  PumpRig pump_;
  Layout layout_;
  uint64_t member_ = 0;
  uint64_t sequence_ = 0;
};

bool RunWindow(std::string_view input) {
  const google::protobuf::LogSilencer quiet;  // It reports each string that is not UTF-8.
  input = input.substr(0, kMostInputBytes);
  int sockets[2];
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
  const auto channel = std::make_shared<window::Channel>(Descriptor(sockets[0]));
  const Descriptor rank(sockets[1]);
  REQUIRE(send(rank.get(), input.data(), input.size(), MSG_DONTWAIT) == std::ssize(input));
  shutdown(rank.get(), SHUT_WR);

  Receivers receivers(channel, rank.get());
  bool accepted = true;
  while (input.size() >= sizeof(uint32_t)) {
    CheckLimitsReadAll(input.substr(sizeof(uint32_t), kernels::LoadElement<uint32_t>(input.data())));
    const auto sent = TakeMessage<pb::ToAgent>(input);
    if (!sent) break;
    const absl::StatusOr<pb::ToAgent> received = channel->Receive();
    REQUIRE(received.ok() && SortedBytes(*received) == SortedBytes(*sent));
    accepted &= receivers.Take(*received);
  }
  const absl::Status end = channel->Receive().status();
  REQUIRE(input.empty() ? absl::IsCancelled(end) : absl::IsUnavailable(end));
  receivers.End();
  return accepted && input.empty();
}

// Changes, repeats or drops one message.
void MutateWindow(std::string& input, std::minstd_rand& random, MutateBytes mutate_bytes) {
  const google::protobuf::LogSilencer quiet;
  std::vector<pb::ToAgent> messages;
  std::string_view stream = input;
  while (auto message = TakeMessage<pb::ToAgent>(stream)) messages.push_back(*std::move(message));
  if (messages.empty()) messages.emplace_back();
  const auto any = [&] { return messages.begin() + static_cast<int>(random() % messages.size()); };
  switch (random() % 16) {
    case 0:
      messages.erase(any());
      break;
    case 1:
      messages.insert(any(), *any());
      break;
    default:
      MutateMessage(*any(), random, mutate_bytes);
  }
  input.clear();
  for (const pb::ToAgent& message : messages) input += Framed(message);
}

}  // namespace

const Target kWindow = {RunWindow, WindowSeeds, MutateWindow};

}  // namespace weightsync::fuzz
