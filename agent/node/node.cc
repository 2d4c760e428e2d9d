#include "agent/node/node.h"

#include "common/protocol.h"

namespace weightsync::node {
namespace {

// The coordinator cannot be reached for a moment whenever this node is configured before it.
constexpr std::chrono::seconds kConnectGrace(3);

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
  for (Tag tag : memory::kTags) {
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
      spec_(std::make_shared<Spec>(spec)),
      sync_context_(std::make_shared<transport::SyncContext>(account_, services.trusted_fabric)),
      network_(services.transport.Join(sync_context_,
                                       [this](const std::string& peer, const absl::Status& cause) {
                                         fallbacks_.OfPeer(peer, cause, version_);
                                       })),
      trainer_store_(account_, services.kernels, services.pool.size(), services.link_rate),
      distribution_(account_,
                    {.sync = sync,
                     .self = address,
                     .timer = services.timer,
                     .dial = std::bind_front(&Node::Dial, this),
                     .timeout = [this] { return this->spec()->timeout; },
                     .count = std::bind_front(&Stats::CountFallback, &stats_),
                     .meter = std::bind_front(&Stats::Meter, &stats_, "received"),
                     .outgoing = &sync_context_->outgoing},
                    trainer_store_,
                    [this](uint64_t member, uint64_t version, bool reached) {
                      pb::Event event;
                      event.set_member(member);
                      event.mutable_secured()->set_version(version);
                      event.mutable_secured()->set_reached(reached);
                      coordinator_.Send(std::move(event));
                    }),
      coordinator_(services.transport, coordinator,
                   {std::bind_front(&Node::Hello, this), std::bind_front(&Node::OnDirective, this)}) {
  SetSpec(spec);
}

// The host copy's thread and its subscriptions use members that are destroyed before they are.
Node::~Node() {
  distribution_.host_copy.Stop();
  distribution_.host_copy.Drop(std::nullopt);
  ReleaseTransport();
}

void Node::ReleaseTransport() {
  network_->Release();
  sync_context_->outgoing.Clear();
  sync_context_->incoming.Clear();
}

void Node::SetSpec(const Spec& spec) {
  services_.ledger.SetLimit(account_.sync, spec.memory_limit);
  sync_context_->SetSpec(spec);
  absl::MutexLock lock(&mutex_);
  spec_ = std::make_shared<Spec>(spec);
}

void Node::Close(const absl::Status& cause) {
  coordinator_.Close(cause);
  closing().Raise(cause);
}

absl::Status Node::Read(const pb::PieceQuery& query, Gpu* gpu, const Wait& wait,
                        const BatchHandler& handler) {
  return query.role() == pb::PieceQuery::TRAINER ? piece_server_.Read(query, gpu, wait, handler)
                                                 : relay_.Read(query, gpu, wait, handler);
}

std::shared_ptr<transport::Peer> Node::Dial(const std::string& address) {
  if (address == this->address()) return {std::shared_ptr<void>(), this};
  return network_->Dial(address);
}

pb::NodeHello Node::Hello() {
  pb::NodeHello hello;
  hello.set_protocol(kProtocol);
  hello.set_sync(account_.sync);
  hello.set_node(address());
  hello.set_highest_version(services_.versions.Highest(account_.sync));
  for (const auto& [version, incarnation] : trainer_store_.manifests().Incarnations())
    (*hello.mutable_opened())[version] = incarnation;
  absl::MutexLock lock(&mutex_);
  *hello.mutable_commit() = last_commit_;
  return hello;
}

void Node::OnDirective(const pb::Directive& directive) {
  pb::Event answer;
  if (directive.has_open()) {
    services_.versions.Note(account_.sync, directive.open().version());
    offloads_.NoteVersion();
    trainer_store_.Open(directive.open());
  } else if (directive.has_committed()) {
    OnCommit(directive.committed());
  } else if (directive.has_retain()) {
    OnRetain(directive.retain());
  } else if (directive.has_ask_prefetched()) {
    answer.set_prefetched(distribution_.subscriptions.Prefetched(directive.ask_prefetched()));
    absl::MutexLock lock(&mutex_);
    for (const auto& [member, lookahead] : lookaheads_)
      answer.set_prefetched(lookahead->Prepared(answer.prefetched()));
  } else if (directive.has_ask_state()) {
    answer.set_sequence(directive.sequence());
    Observe(*answer.mutable_state());
  } else if (directive.has_release()) {
    distribution_.host_copy.Drop(std::nullopt);
    distribution_.manifests.DropBefore(UINT64_MAX);
    distribution_.cache.KeepOnly([](uint64_t) { return false; });
    trainer_store_.Release();
    ReleaseTransport();
    absl::MutexLock lock(&mutex_);
    last_commit_.Clear();
  }
  if (answer.body_case() != pb::Event::BODY_NOT_SET) coordinator_.Send(std::move(answer));
  if (trainer_store_.needed()) return;
  // Closing a GPU is slow, so it is done without the lock.
  std::set<std::shared_ptr<transport::GpuContext>> idle;
  absl::MutexLock lock(&mutex_);
  idle.swap(inherited_);
}

void Node::OnCommit(const pb::CommitRecord& commit) {
  distribution_.manifests.DropBefore(commit.previous());
  distribution_.host_copy.Commit({commit.version(), commit.incarnation()});
  absl::MutexLock lock(&mutex_);
  last_commit_ = commit;
  for (const auto& [member, lookahead] : lookaheads_) lookahead->NoteCommit(commit.version());
}

void Node::OnRetain(const pb::Retain& retain) {
  memory::Ledger& ledger = services_.ledger;
  services_.versions.Note(account_.sync, retain.committed());
  if (version_.exchange(retain.committed()) != retain.committed()) {
    ledger.AgeRefusal(account_.sync);
    sync_context_->outgoing.Age();
    sync_context_->incoming.Age();
    offloads_.NoteVersion();
  }
  const bool relays = std::ranges::any_of(retain.chains(), &pb::Chain::has_downstream);
  ledger.SetAside(
      account_.sync,
      retain.set_aside_bytes() + (relays ? distribute::RelayWindowBytes(ledger.Limit(account_.sync)) : 0));
  trainer_store_.Retain(retain);
  distribution_.cache.KeepOnly([retain](uint64_t version) {
    return std::ranges::count(retain.pinned(), version) > 0 ||
           (version >= retain.committed() && retain.delivery() != pb::Retain::DELIVERED);
  });
  if (distribution_.peers.SetChains(retain)) distribution_.subscriptions.OnChainsChanged();
}

void Node::Inherit(std::shared_ptr<transport::GpuContext> context) {
  if (context == nullptr || spec()->transport != Spec::Transport::kNccl || !trainer_store_.needed()) return;
  absl::MutexLock lock(&mutex_);
  inherited_.insert(std::move(context));
}

void Node::SetLookahead(uint64_t member, update::Lookahead* lookahead) {
  absl::MutexLock lock(&mutex_);
  lookaheads_.erase(member);
  if (lookahead != nullptr) lookaheads_[member] = lookahead;
}

void Node::SetReplicaVersion(uint64_t member, const std::optional<ReplicaVersion>& held) {
  absl::MutexLock lock(&mutex_);
  replica_versions_.erase(member);
  if (held) replica_versions_[member] = *held;
}

void Node::Observe(pb::SyncState& state) const {
  // Idle clients try to join again at least every three seconds.
  constexpr std::chrono::seconds kRejoinGrace(5);
  state.set_settling(!coordinator_.UpSince(Clock::now() - kRejoinGrace));
  state.set_coordinator(coordinator_.address());
  DescribeMemory(account_, state);
  state.set_fallback(fallbacks_.First(version_));
  state.set_link_failure(std::string(coordinator_.DownSince(Clock::now() - kConnectGrace).message()));
  if (trainer_store_.needed() || distribution_.host_copy.claimed()) state.set_needed(true);
}

void Node::Collect(Scrape& scrape) const {
  const std::string& sync = account_.sync;
  for (Tag tag : memory::kTags) {
    scrape.Add(metric::kHostMemory, {{"sync", sync}, {"tag", ToString(tag)}},
               static_cast<double>(account_.ledger.Held(sync, tag)));
  }
  const Labels labels = {{"sync", sync}};
  scrape.Add(metric::kHostMemoryLimit, labels, static_cast<double>(account_.ledger.Limit(sync)));
  scrape.Add(metric::kHostMemoryHeadroom, labels,
             static_cast<double>(account_.ledger.Headroom(sync, Tag::kStore)));
  scrape.Add(metric::kHostMemoryPeak, labels, static_cast<double>(account_.ledger.Peak(sync)));
  scrape.Add(metric::kMemoryPressure, labels, account_.ledger.Refusal(sync).empty() ? 0 : 1);
  scrape.Add(metric::kConnected, labels, coordinator_.DownSince(Clock::now() - kConnectGrace).ok() ? 1 : 0);
  scrape.Add(metric::kVersion, labels, static_cast<double>(version_));
  stats_.Collect(labels, scrape);

  std::map<std::pair<std::string, std::string>, ReplicaVersion> replicas;
  absl::MutexLock lock(&mutex_);
  for (const auto& [member, held] : replica_versions_) {
    ReplicaVersion& least = replicas.try_emplace({held.group, held.replica}, held).first->second;
    least.version = std::min(least.version, held.version);
    least.ready &= held.ready;
  }
  for (const auto& [key, held] : replicas) CollectReplicaVersion(sync, held, scrape);
}

}  // namespace weightsync::node
