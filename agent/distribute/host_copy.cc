#include "agent/distribute/host_copy.h"

#include "absl/container/flat_hash_set.h"
#include "agent/distribute/distribution.h"
#include "common/thread.h"

namespace weightsync::distribute {
namespace {

constexpr char kCopyOwner[] = "the engines' base";
// Sharing less than this part of a set would keep all the arenas of an old plan alive.
constexpr int64_t kLeastShare = 4;

absl::Status AllocateRest(const Interest& interest, const Account& account, HostCopy::PieceSet& set) {
  std::vector<uint64_t> ids;
  std::vector<int64_t> sizes;
  // In the order in which a wake reads them.
  for (const auto& list : interest.lists) {
    for (uint32_t i = 0; i < list->size(); ++i) {
      if (!set.pieces.try_emplace(list->id(i)).second) continue;
      ids.push_back(list->id(i));
      sizes.push_back(list->elements(i) * list->width(i));
    }
  }
  if (set.pieces.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(
      set.index, account.Acquire(Tag::kPlan, kCopyOwner, std::ssize(set.pieces) * kTableBytesPerCopiedPiece));
  ASSIGN_OR_RETURN(std::vector<Bytes> granted,
                   memory::AllocateAll(account, Tag::kStore, kCopyOwner, sizes, memory::Sharing::kReadOnly));
  for (size_t i = 0; i < ids.size(); ++i)
    set.pieces[ids[i]] = std::make_shared<store::StoredPiece>(std::move(granted[i]), sizes[i]);
  return absl::OkStatus();
}

}  // namespace

store::StoredPiece* HostCopy::PieceSet::Find(uint64_t id) const {
  const auto found = pieces.find(id);
  return found == pieces.end() ? nullptr : found->second.get();
}

void HostCopy::Reader::Pin(const Search& search) {
  if (patience_ && pin_ == nullptr && copy_.claimed())
    pin_ = copy_.Pin(search.version,
                     {std::min(search.wait.deadline, Clock::now() + *patience_), search.wait.interrupt});
}

absl::Status HostCopy::Reader::Get(Search& search, Requests requests, Handler handler) {
  const std::string& self = copy_.node_.peers.self();
  if (std::ranges::all_of(requests, [&](const auto* request) { return request->list->source() == self; }))
    return absl::OkStatus();
  Pin(search);
  for (PieceRequest* request : requests) {
    const uint64_t target = request->target.value_or(0);
    auto stored = request->target ? copy_.Find(request->id(), target) : nullptr;
    const Piece piece = stored != nullptr ? request->piece() : Piece();
    if (stored == nullptr || piece.bytes() != stored->size()) continue;
    if (search.reader == Search::Reader::kTakesLoans) {
      RETURN_IF_ERROR(
          handler(*request, {.loan = store::Loan{stored->view(piece).AsConst(), stored->bytes()}}));
    } else if (std::optional<Frame> whole = stored->Read(piece, target)) {
      stored = nullptr;  // The handler may wait for a peer, and the copy must stay evictable meanwhile.
      RETURN_IF_ERROR(handler(*request, {{*std::move(whole)}}));
    }
  }
  return absl::OkStatus();
}

HostCopy::HostCopy(Distribution& node, publish::TrainerStore& trainer_store, Progress progress)
    : node_(node),
      trainer_store_(trainer_store),
      progress_(std::move(progress)),
      offer_(node.account.ledger.Offer(node.account.sync, *this)) {}

void HostCopy::Stop() {
  changing_.Lock();
  const std::jthread thread = std::move(thread_);
  mutex_.Lock();
  stopped_ = true;
  running_ = false;
  const std::shared_ptr<Interrupt> pass = pass_;
  mutex_.Unlock();
  changing_.Unlock();
  if (pass != nullptr) pass->Raise(absl::CancelledError());
}

HostCopy::PieceSet HostCopy::FindShared(const Interest& interest) const {
  PieceSet set;
  absl::flat_hash_map<uint64_t, int64_t> sizes;
  for (const auto& list : interest.lists) {
    for (uint32_t i = 0; i < list->size(); ++i) {
      const int64_t size = list->elements(i) * list->width(i);
      if (sizes.try_emplace(list->id(i), size).second) set.bytes += size;
    }
  }
  for (const auto& [member, other] : claims()) {
    if (other.pieces == nullptr) continue;
    decltype(set.pieces) common;
    int64_t shared = 0;
    for (const auto& [id, stored] : other.pieces->pieces) {
      const auto found = sizes.find(id);
      if (found == sizes.end() || found->second != stored->size()) continue;
      common.emplace(id, stored);
      shared += stored->size();
    }
    if (kLeastShare * shared >= std::min(set.bytes, other.pieces->bytes)) set.pieces.merge(common);
  }
  return set;
}

absl::Status HostCopy::AddClaim(uint64_t member, const std::shared_ptr<const Interest>& interest,
                                uint64_t version, const Account& account) {
  absl::MutexLock changing(&changing_);
  if (!thread_.joinable()) {
    ASSIGN_OR_RETURN(thread_, StartThread("the host copy", [this] { Run(); }));
    absl::MutexLock lock(&mutex_);
    running_ = !stopped_;
  }
  std::shared_ptr<const PieceSet> pieces;
  for (const auto& [other, claim] : claims()) {
    if (claim.pieces != nullptr && other == member && claim.interest == interest) return absl::OkStatus();
    if (claim.pieces != nullptr && claim.interest->lists == interest->lists) pieces = claim.pieces;
  }
  if (pieces == nullptr) {
    PieceSet set = FindShared(*interest);
    // What only its last plan needed makes room.
    Change([&](auto& claims) { claims[member].pieces = nullptr; });
    RETURN_IF_ERROR(AllocateRest(*interest, account, set));
    pieces = std::make_shared<PieceSet>(std::move(set));
  }
  Change([&](auto& claims) {
    Claim& claim = claims[member];
    claim.interest = interest;
    claim.pieces = pieces;
    claim.followed = version;
  });
  return absl::OkStatus();
}

void HostCopy::Change(absl::FunctionRef<void(std::map<uint64_t, Claim>&)> change) {
  mutex_.Lock();
  const std::map<uint64_t, Claim> before = claims_;
  change(claims_);
  const std::map<uint64_t, Claim> after = claims_;
  expiry_ = Time::max();
  for (const auto& [member, claim] : after) expiry_ = std::min(expiry_, claim.until);
  mutex_.Unlock();
  using EngineUse = publish::TrainerStore::EngineUse;
  EngineUse use = EngineUse::kNone;
  for (const auto& [member, claim] : after) {
    use = std::max(use, claim.use >= Use::kAsleep ? EngineUse::kReliedOn : EngineUse::kWanted);
    if (claim.follows()) node_.subscriptions.Follow(claim.follower, claim.interest, claim.followed);
  }
  for (const auto& [member, claim] : before) {
    if (!after.contains(member) || !after.at(member).follows()) node_.subscriptions.Unfollow(claim.follower);
  }
  trainer_store_.SetEngineUse(use);
}

void HostCopy::SetUse(uint64_t member, Use use, bool reported) {
  absl::MutexLock changing(&changing_);
  Change([&](auto& claims) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Claim& claim = claims[member];
    claim.use = use;
    claim.reported = reported;
    claim.fetches = use != Use::kAwake;
    redo_pass_ |= claim.fetches;
    if (use == Use::kAwake) claim.followed = std::max(claim.followed, passed_);
  });
}

void HostCopy::Protect(uint64_t member, Use use) {
  absl::MutexLock changing(&changing_);
  Change([&](auto& claims) { claims[member].use = use; });
}

void HostCopy::Leave(uint64_t member, Time until) {
  absl::MutexLock changing(&changing_);
  Change([&](auto& claims) {
    const auto found = claims.find(member);
    if (found == claims.end()) return;
    found->second.use = Use::kLoading;
    found->second.fetches = true;
    found->second.until = until;
  });
}

void HostCopy::Drop(std::optional<uint64_t> member) {
  absl::MutexLock changing(&changing_);
  Change([&](auto& claims) {
    std::erase_if(claims, [&](const auto& entry) { return !member || entry.first == member; });
  });
}

std::shared_ptr<const HostCopy::PieceSet> HostCopy::PiecesOf(uint64_t member) const {
  absl::ReaderMutexLock lock(&mutex_);
  const auto found = claims_.find(member);
  return found == claims_.end() ? nullptr : found->second.pieces;
}

std::shared_ptr<const store::StoredPiece> HostCopy::Find(uint64_t piece, uint64_t fingerprint) const {
  absl::ReaderMutexLock lock(&mutex_);
  for (const auto& [member, claim] : claims_) {
    const store::StoredPiece* stored = claim.pieces != nullptr ? claim.pieces->Find(piece) : nullptr;
    if (stored != nullptr && stored->fingerprint() == fingerprint) return claim.pieces->pieces.at(piece);
  }
  return nullptr;
}

VersionId HostCopy::Due() const {
  const VersionId version = pins_ > 0 ? demanded_ : committed_;
  return version.number > passed_ || (redo_pass_ && version.number == passed_) ? version : VersionId();
}

std::shared_ptr<const void> HostCopy::Pin(VersionId version, const Wait& wait) {
  bool interrupted = false;
  const Interrupt::Watch watch(wait.interrupt, [&](const absl::Status&) {
    absl::MutexLock lock(&mutex_);
    interrupted = true;
  });
  absl::MutexLock lock(&mutex_);
  if (version.number > committed_.number) return nullptr;  // A peer may ask for any.
  if (pins_++ == 0 || version.number >= demanded_.number) demanded_ = version;
  AwaitUntil(mutex_, wait.deadline, [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return interrupted || !running_ || (pass_ == nullptr && Due().number == 0);
  });
  return {this, [this](const void*) {
            absl::MutexLock release(&mutex_);
            --pins_;
          }};
}

int64_t HostCopy::EvictableBytes(Need need) const {
  if (need < Need::kRequired) return 0;
  std::map<const PieceSet*, bool> relied_on;
  absl::ReaderMutexLock lock(&mutex_);
  for (const auto& [member, claim] : claims_) relied_on[claim.pieces.get()] |= claim.use == Use::kRelying;
  relied_on.erase(nullptr);
  if (std::ranges::all_of(relied_on, [](const auto& set) { return set.second; })) return 0;
  int64_t bytes = node_.account.HeldBy(kCopyOwner);
  for (const auto& [set, relied] : relied_on) bytes -= relied ? set->bytes : 0;
  return std::max<int64_t>(bytes, 0);
}

bool HostCopy::Evict(Need need) {
  if (EvictableBytes(need) == 0) return false;
  mutex_.Lock();
  for (auto& [member, claim] : claims_) {
    if (claim.use != Use::kRelying) claim.pieces = nullptr;
  }
  redo_pass_ = true;  // So that the coordinator hears of those that are asleep.
  const std::shared_ptr<Interrupt> pass = pass_;
  mutex_.Unlock();
  if (pass != nullptr) pass->Raise(absl::CancelledError());
  return true;
}

void HostCopy::Run() {
  while (true) {
    absl::ReleasableMutexLock lock(&mutex_);
    AwaitUntil(mutex_, expiry_, [&, awaited = expiry_]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return stopped_ || expiry_ != awaited || Due().number != 0;
    });
    if (stopped_) return;
    const VersionId version = Due();
    redo_pass_ &= version.number == 0;
    const std::shared_ptr<Interrupt> pass = pass_ = std::make_shared<Interrupt>();
    lock.Release();

    const Wait wait{Clock::now() + node_.peers.timeout(), *pass};
    bool sparse = true;
    for (const auto& [member, claim] : version.number != 0 ? claims() : std::map<uint64_t, Claim>()) {
      // What is left behind is fetched by the round that needs it, which also reports why it cannot be.
      const bool reached = claim.pieces != nullptr && Advance(claim, version, wait, sparse).ok();
      if (claim.reported) progress_(member, version.number, reached);
    }
    mutex_.Lock();
    pass_ = nullptr;
    passed_ = std::max(passed_, version.number);
    mutex_.Unlock();
    absl::MutexLock changing(&changing_);
    Change([&](auto& claims) {
      std::erase_if(claims, [now = Clock::now()](const auto& entry) { return now >= entry.second.until; });
      // An engine that wakes with a backup of its own can use the last deltas, which are small.
      for (auto& [member, claim] : claims) {
        if (version.number != 0) claim.followed = version.number - (claim.fetches && sparse ? 1 : 0);
      }
    });
  }
}

absl::Status HostCopy::Advance(const Claim& claim, VersionId version, const Wait& wait, bool& sparse) const {
  const PieceLists& lists = claim.interest->lists;
  if (lists.empty()) return absl::OkStatus();
  const PieceSet& set = *claim.pieces;
  FetchStats stats;
  const PieceList& last = *lists.back();
  const bool fresh = !set.Find(last.id(last.size() - 1))->fingerprint();
  Search search{version, claim.interest->lane, Search::Reader::kTakesFrames, fresh, wait, stats};
  Upstream upstream{node_.peers};
  CachedSource shared(node_, &upstream.all);
  Fetcher source({&node_.subscriptions, &shared, &upstream.all});
  std::vector<ManifestRequest> manifests;
  for (const auto& list : lists) manifests.push_back({list.get()});
  absl::Status status = source.Describe(search, PointersTo(manifests));

  std::vector<PieceRequest> requests;
  absl::flat_hash_set<uint64_t> listed;
  const auto fetch = [&] {
    status.Update(source.Get(search, PointersTo(requests), [&](PieceRequest& request, Delivery&& delivery) {
      sparse &= delivery.frames.empty() || delivery.frames.front().header.encoding != delta::Encoding::kWhole;
      set.Find(request.id())->Advance(request.piece(), delivery.frames, trainer_store_.kernels());
      return absl::OkStatus();
    }));
    for (const PieceRequest& request : std::exchange(requests, {})) {
      if (set.Find(request.id())->fingerprint() != request.target)
        status.Update(Unavailable("no node has a piece."));
    }
    listed.clear();
  };
  for (const auto& [list, manifest] : manifests) {
    if (manifest == nullptr) status.Update(Unavailable("no node can describe the version."));
    for (uint32_t i = 0; manifest != nullptr && i < list->size(); ++i) {
      const uint64_t target = manifest->fingerprints(static_cast<int>(i));
      const std::optional<uint64_t> held = set.Find(list->id(i))->fingerprint();
      if (held == target || (!held && !claim.fetches) || !listed.insert(list->id(i)).second) continue;
      requests.push_back({list, i, 0, held, target});
      if (requests.size() == kMostRequests) fetch();
    }
  }
  fetch();
  node_.peers.Count(stats);
  return status;
}

}  // namespace weightsync::distribute
