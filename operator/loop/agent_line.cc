#include "operator/loop/agent_line.h"

#include <google/protobuf/util/message_differencer.h>

#include "agent.grpc.pb.h"
#include "common/log.h"
#include "common/rpc.h"
#include "common/thread.h"

namespace weightsync {
namespace {

using google::protobuf::util::MessageDifferencer;

constexpr std::chrono::seconds kCallTimeout(5);
constexpr std::chrono::seconds kPoll(1);
constexpr std::chrono::seconds kIdlePoll(10);
// An agent saves each configuration, so a burst of new pods is sent in few.
constexpr std::chrono::milliseconds kLeastGap(100);
// A failure's wording can alternate, and each change of it is a write to every resource on the node.
constexpr int kRepeatsToReword = 5;

// The highest version rises all the time, and matters only to an agent that is new to a sync.
bool SameOrders(const pb::Configuration& a, const pb::Configuration& b) {
  MessageDifferencer differencer;
  differencer.IgnoreField(pb::Configuration::descriptor()->FindFieldByName("generation"));
  differencer.IgnoreField(pb::SyncConfiguration::descriptor()->FindFieldByName("highest_version"));
  return differencer.Compare(a, b);
}

}  // namespace

AgentLine::AgentLine(const Options& options, std::string node, std::string address)
    : options_(options), node_(std::move(node)), address_(std::move(address)) {}

absl::Status AgentLine::Start() {
  ASSIGN_OR_RETURN(thread_, StartThread("the line to an agent", [this] { Run(); }));
  return absl::OkStatus();
}

void AgentLine::Close() {
  closed_.Raise(absl::CancelledError());
  Poke();
}

void AgentLine::Poke() {
  absl::MutexLock lock(&mutex_);
  poked_ = true;
}

AgentSight AgentLine::Sight(const std::string& sync) const {
  absl::MutexLock lock(&mutex_);
  AgentSight sight{address_, seen_ != nullptr && problem_.empty(), problem_};
  if (!sight.answering) return sight;
  if (const auto found = seen_->syncs().find(sync); found != seen_->syncs().end()) sight.sync = found->second;
  return sight;
}

std::optional<Time> AgentLine::last_heard() const {
  absl::MutexLock lock(&mutex_);
  return last_heard_;
}

void AgentLine::Run() {
  pb::Agent::Stub stub(OpenChannel(address_, options_.credentials));
  pb::Configuration sent;
  while (closed_.status().ok()) {
    mutex_.Lock();
    const std::shared_ptr<const pb::Observation> seen = seen_;
    poked_ = false;
    mutex_.Unlock();
    std::optional<pb::Configuration> wanted = seen ? options_.wanted(node_, *seen) : std::nullopt;
    if (wanted) wanted->set_node(NamedAddress(node_, address_));
    // Another generation means that the agent has lost its saved state, or was last told by another leader.
    const bool configure = wanted && (seen->generation() != sent.generation() || !SameOrders(*wanted, sent));
    if (configure) wanted->set_generation(options_.next_generation());

    grpc::ClientContext context;
    SetDeadline(context, Clock::now() + kCallTimeout);
    pb::Observation answer;
    absl::Status status;
    {
      const Interrupt::Watch watch(closed_, [&](const absl::Status&) { context.TryCancel(); });
      status = FromGrpc(
          configure ? stub.Configure(&context, *wanted, &answer) : stub.Observe(&context, {}, &answer),
          address_);
    }
    if (!closed_.status().ok()) return;
    if (configure) sent = status.ok() ? *std::move(wanted) : pb::Configuration();
    const bool at_once =
        status.ok() && (configure || seen == nullptr || answer.generation() != seen->generation());
    const Time next = Clock::now() + (at_once                                 ? Duration::zero()
                                      : status.ok() && answer.syncs().empty() ? kIdlePoll
                                                                              : kPoll);
    status.ok() ? Succeeded(std::move(answer)) : Failed(status);

    if (!closed_.Sleep(kLeastGap)) return;
    absl::MutexLock lock(&mutex_);
    AwaitUntil(mutex_, next, [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return poked_; });
  }
}

void AgentLine::Succeeded(pb::Observation observation) {
  const auto after = std::make_shared<const pb::Observation>(std::move(observation));
  mutex_.Lock();
  const std::shared_ptr<const pb::Observation> before = std::exchange(seen_, after);
  const bool recovered = before == nullptr || !problem_.empty();
  last_heard_ = Clock::now();
  failing_since_.reset();
  problem_.clear();
  mutex_.Unlock();

  if (recovered) return options_.changed("");
  for (const auto& [name, state] : after->syncs()) {
    const auto known = before->syncs().find(name);
    if (known == before->syncs().end() || known->second.SerializeAsString() != state.SerializeAsString())
      options_.changed(name);
  }
  for (const auto& [name, state] : before->syncs()) {
    if (!after->syncs().contains(name)) options_.changed(name);
  }
}

void AgentLine::Failed(const absl::Status& status) {
  const std::string failure =
      absl::IsInvalidArgument(status)
          ? absl::StrCat("the agent at ", address_, " refuses its configuration: ", status.message())
          : std::string(status.message());
  repeats_ = std::exchange(last_failure_, failure) == failure ? repeats_ + 1 : 1;
  {
    absl::MutexLock lock(&mutex_);
    failing_since_ = failing_since_.value_or(Clock::now());
    if (Clock::now() - *failing_since_ < options_.patience || problem_ == failure) return;
    if (!problem_.empty() && repeats_ < kRepeatsToReword) return;
    problem_ = failure;
  }
  LogSparingly(Level::kWarning, "an agent does not answer", {{"node", node_}, {"cause", failure}});
  options_.changed("");
}

}  // namespace weightsync
