#include "agent/sync/node.h"

#include "common/protocol.h"

namespace weightsync {
namespace {

// A link is down for a moment whenever this node is configured before its coordinator.
constexpr std::chrono::seconds kLinkGrace(3);

void DescribeMemory(const Account& account, pb::SyncState& state) {
  constexpr int kHoldersShown = 5;
  std::map<Tag, int64_t> tags;
  for (const auto& [tag, owner, bytes] : account.ledger.Holdings(account.sync)) {
    tags[tag] += bytes;
    state.set_host_memory(state.host_memory() + bytes);
    if (state.holders_size() == kHoldersShown) continue;
    pb::HeldMemory& holder = *state.add_holders();
    holder.set_tag(ToString(tag));
    holder.set_owner(owner);
    holder.set_bytes(bytes);
  }
  for (Tag tag : kTags) {
    pb::HeldMemory& all = *state.add_tags();
    all.set_tag(ToString(tag));
    all.set_bytes(tags[tag]);
  }
  state.set_host_memory_peak(account.ledger.Peak(account.sync));
  state.set_host_memory_limit(account.ledger.Limit(account.sync));
  state.set_pressure(account.ledger.Refusal(account.sync));
}

}  // namespace

Node::Node(const Services& services, const std::string& sync, const std::string& address,
           const std::string& coordinator, const Spec& spec)
    : services_(services),
      account_{services.ledger, sync},
      chooser_context_{sync,
                       seats_,
                       [this] { return this->spec(); },
                       [this] { return AllowsNccl(); },
                       [this] {
                         absl::MutexLock lock(&mutex_);
                         return rerouting_;
                       },
                       [this](const std::string& peer, const absl::Status& cause) {
                         detours_.OfPeer(peer, cause, committed_);
                       }},
      holdings_(account_, services.pool.size(), services.link_rate),
      source_(holdings_, services.kernels),
      origin_(holdings_, services.kernels),
      inbox_(account_, {[this](const std::string& peer) { return DialRelay(peer); },
                        [this] { return relay_patience(); },
                        [this](const char* reason) {
                          stats_.Count(metric::kFallbacks, {{"reason", reason}});
                        }}),
      depot_(account_),
      base_(account_, services.kernels, inbox_, source_,
            [this](uint64_t member, uint64_t version, bool reached) {
              link_.SendSecured(member, version, reached);
            }),
      relay_(history_, inbox_, depot_, base_, [this] { return relay_patience(); }),
      supplier_(origin_, relay_),
      sink_context_{sync,
                    address,
                    services.kernels,
                    account_,
                    holdings_.deltas,
                    origin_,
                    history_,
                    inbox_,
                    depot_,
                    base_,
                    [this](const std::string& peer) { return Dial(peer); },
                    [this](const std::string& peer) { return DialRelay(peer); }},
      link_(services.transport, coordinator,
            {[this] {
               pb::NodeHello hello;
               hello.set_protocol(kProtocol);
               hello.set_sync(account_.sync);
               hello.set_node(sink_context_.node);
               hello.set_highest_version(services_.versions.Highest(account_.sync));
               *hello.mutable_commit() = history_.last_commit();
               for (const auto& [version, incarnation] : holdings_.journal.Incarnations())
                 (*hello.mutable_opened())[version] = incarnation;
               return hello;
             },
             [this](const pb::Directive& directive) { OnDirective(directive); }}) {
  SetSpec(spec);
}

// Their threads use members that are destroyed before they are.
Node::~Node() {
  base_.Stop();
  base_.Drop(std::nullopt);
}

std::shared_ptr<const Spec> Node::spec() const {
  absl::MutexLock lock(&mutex_);
  return spec_;
}

void Node::SetSpec(const Spec& spec) {
  services_.ledger.SetLimit(account_.sync, spec.memory_limit);
  base_.SetTimeout(spec.timeout);
  std::shared_ptr<Interrupt> rerouting;
  {
    absl::MutexLock lock(&mutex_);
    if (spec_ != nullptr && spec_->transport != spec.transport)
      rerouting = std::exchange(rerouting_, std::make_shared<Interrupt>());
    spec_ = std::make_shared<Spec>(spec);
  }
  if (rerouting != nullptr) rerouting->Raise(absl::CancelledError("its transport changes."));
}

void Node::Close(const absl::Status& cause) {
  link_.Close(cause);
  closing_.Raise(cause);
}

std::shared_ptr<Supplier> Node::Dial(const std::string& address) {
  if (address == sink_context_.node)
    return std::make_shared<DialedSupplier>(std::shared_ptr<Supplier>(std::shared_ptr<void>(), &supplier_),
                                            history_, nullptr);
  return std::make_shared<DialedSupplier>(
      CreateChooser(chooser_context_, address, services_.transport.Dial(address)), history_, &stats_);
}

std::shared_ptr<Supplier> Node::DialRelay(const std::string& address) {
  return AsRelay(Dial(address), address, relay_patience());
}

void Node::OnDirective(const pb::Directive& directive) {
  if (directive.has_open()) {
    services_.versions.Note(account_.sync, directive.open().version());
    shelf_.DropStopgaps();
    source_.Open(directive.open());
  } else if (directive.has_committed()) {
    history_.NoteCommit(directive.committed());
    absl::MutexLock lock(&mutex_);
    for (const auto& [member, lookahead] : lookaheads_)
      lookahead->NoteCommit(directive.committed().version());
  } else if (directive.has_retain()) {
    services_.versions.Note(account_.sync, directive.retain().committed());
    if (committed_.exchange(directive.retain().committed()) != directive.retain().committed()) {
      services_.ledger.AgeRefusal(account_.sync);
      shelf_.DropStopgaps();
    }
    source_.Retain(directive.retain());
    depot_.Retain(directive.retain());
    inbox_.SetFeeders(directive.retain());
    base_.Commit(directive.retain().committed());
  } else if (directive.has_ask_staged()) {
    uint64_t staged = inbox_.Staged(directive.ask_staged());
    mutex_.Lock();
    for (const auto& [member, lookahead] : lookaheads_) staged = lookahead->Prepared(staged);
    mutex_.Unlock();
    link_.SendStaged(staged);
  } else if (directive.has_ask_state()) {
    pb::SyncState state;
    Observe(state);
    link_.SendState(directive.sequence(), std::move(state));
  } else if (directive.has_release()) {
    base_.Drop(std::nullopt);
    source_.Release();
    history_.Clear();
  }
  if (source_.needed()) return;
  std::set<std::shared_ptr<Seat>> idle;  // Closing a GPU is slow, so it is done without the lock.
  absl::MutexLock lock(&mutex_);
  idle.swap(inherited_);
}

void Node::Inherit(std::shared_ptr<Seat> seat) {
  if (seat == nullptr || spec()->transport != Spec::Transport::kNccl || !source_.needed()) return;
  absl::MutexLock lock(&mutex_);
  inherited_.insert(std::move(seat));
}

absl::StatusOr<std::unique_ptr<Window>> Node::CreateWindow(const std::string& owner, const pb::Join& join) {
  return CreateHostWindow(account_.Near(NumaNodeOf(join.device())), owner, pool().size(), join.has_device());
}

void Node::SetLookahead(uint64_t member, Lookahead* lookahead) {
  absl::MutexLock lock(&mutex_);
  lookaheads_.erase(member);
  if (lookahead != nullptr) lookaheads_[member] = lookahead;
}

void Node::SetStanding(uint64_t member, const std::optional<Standing>& standing) {
  absl::MutexLock lock(&mutex_);
  standings_.erase(member);
  if (standing) standings_[member] = *standing;
}

void Node::Observe(pb::SyncState& state) const {
  // Idle clients try to join again at least every three seconds.
  constexpr std::chrono::seconds kRejoinGrace(5);
  state.set_settling(!link_.UpSince(Clock::now() - kRejoinGrace));
  state.set_coordinator(link_.coordinator());
  DescribeMemory(account_, state);
  state.set_fallback(detours_.First(committed_));
  state.set_link_failure(std::string(link_.DownSince(Clock::now() - kLinkGrace).message()));
  if (source_.needed() || base_.claimed()) state.set_needed(true);
}

void Node::Collect(Scrape& scrape) const {
  const std::string& sync = account_.sync;
  for (Tag tag : kTags) {
    scrape.Add(metric::kHostMemory, {{"sync", sync}, {"tag", ToString(tag)}},
               static_cast<double>(account_.ledger.Held(sync, tag)));
  }
  scrape.Add(metric::kHostMemoryLimit, {{"sync", sync}}, static_cast<double>(account_.ledger.Limit(sync)));
  scrape.Add(metric::kHostMemoryHeadroom, {{"sync", sync}},
             static_cast<double>(account_.ledger.Headroom(sync)));
  scrape.Add(metric::kHostMemoryPeak, {{"sync", sync}}, static_cast<double>(account_.ledger.Peak(sync)));
  scrape.Add(metric::kMemoryPressure, {{"sync", sync}}, account_.ledger.Refusal(sync).empty() ? 0 : 1);
  scrape.Add(metric::kConnected, {{"sync", sync}}, link_.DownSince(Clock::now() - kLinkGrace).ok() ? 1 : 0);
  scrape.Add(metric::kVersion, {{"sync", sync}}, static_cast<double>(committed_));
  stats_.Collect({{"sync", sync}}, scrape);

  std::map<std::pair<std::string, std::string>, Standing> replicas;
  absl::MutexLock lock(&mutex_);
  for (const auto& [member, standing] : standings_) {
    Standing& least = replicas.try_emplace({standing.group, standing.replica}, standing).first->second;
    least.version = std::min(least.version, standing.version);
    least.ready &= standing.ready;
  }
  for (const auto& [key, standing] : replicas) CollectStanding(sync, standing, scrape);
}

}  // namespace weightsync
