#include "agent/sync/base.h"

#include "agent/sync/apply.h"
#include "agent/sync/fetch.h"
#include "common/random_id.h"

namespace weightsync {
namespace {

constexpr char kBaseOwner[] = "the engines' base";
constexpr int64_t kLeastShare = 4;
// Also how late a claim may expire.
constexpr std::chrono::milliseconds kBaseTick(100);

}  // namespace

void Base::Stop() {
  stop_.Raise(absl::CancelledError());
  if (thread_.joinable()) thread_.join();
}

absl::StatusOr<PieceSet> Base::Reserve(const Needs& needs, Holding& holding,
                                       std::optional<uint32_t> numa_node) {
  absl::flat_hash_map<uint64_t, std::pair<const Piece*, int>> wanted;
  int64_t elements = 0;
  for (const auto& [source, need] : needs.by_source) {
    for (size_t i = 0; i < need.pieces.size(); ++i) {
      const Piece& piece = need.pieces[i];
      if (wanted.try_emplace(piece.id, &piece, need.widths[i]).second) elements += piece.box.elements();
    }
  }
  PieceSet pieces;
  for (const auto& [member, other] : holdings_) {
    PieceSet common;
    int64_t shared = 0;
    int64_t its_elements = 0;
    for (const auto& [id, stored] : *other.pieces) {
      its_elements += stored->piece().box.elements();
      const auto found = wanted.find(id);
      if (found == wanted.end() || found->second.second != stored->width() ||
          found->second.first->box != stored->piece().box)
        continue;
      common.emplace(id, stored);
      shared += stored->piece().box.elements();
    }
    // A few small pieces in common would keep all the arenas of an old plan alive.
    if (kLeastShare * shared >= std::min(elements, its_elements)) pieces.merge(common);
  }
  std::vector<std::pair<const Piece*, int>> fresh;
  std::vector<int64_t> sizes;
  // In the order in which a wake reads them.
  for (const auto& [source, need] : needs.by_source) {
    for (size_t i = 0; i < need.pieces.size(); ++i) {
      const Piece& piece = need.pieces[i];
      if (pieces.contains(piece.id) || wanted.at(piece.id).first != &piece) continue;
      fresh.emplace_back(&piece, need.widths[i]);
      sizes.push_back(piece.box.elements() * need.widths[i]);
    }
  }
  holding.pieces = std::make_shared<PieceSet>();  // What only its last plan needed makes room.
  absl::StatusOr<std::vector<Bytes>> granted =
      AllocateAll(account_.Near(numa_node), Tag::kStore, kBaseOwner, sizes, Sharing::kReadOnly);
  if (!granted.ok()) return granted.status();
  for (size_t i = 0; i < fresh.size(); ++i) {
    const auto& [piece, width] = fresh[i];
    pieces[piece->id] = std::make_shared<StoredPiece>(*piece, width, std::move((*granted)[i]));
  }
  return pieces;
}

absl::StatusOr<std::shared_ptr<const PieceSet>> Base::Claim(uint64_t member,
                                                            const std::shared_ptr<const Needs>& needs,
                                                            uint64_t version,
                                                            std::optional<uint32_t> numa_node) {
  absl::MutexLock lock(&mutex_);
  if (!thread_.joinable()) thread_ = std::jthread([this] { Run(); });
  Holding& holding =
      holdings_.try_emplace(member, Holding{RandomId(), nullptr, std::make_shared<PieceSet>()}).first->second;
  source_.SetKept(true);
  if (holding.needs == needs) return holding.pieces;

  absl::StatusOr<PieceSet> pieces = Reserve(*needs, holding, numa_node);
  if (!pieces.ok()) {
    holding.needs = nullptr;
    inbox_.Unfollow(holding.follower);
    return pieces.status();
  }
  holding.needs = needs;
  holding.pieces = std::make_shared<PieceSet>(*std::move(pieces));
  Follow(holding, version);
  return holding.pieces;
}

void Base::Follow(const Holding& holding, uint64_t version) {
  if (holding.needs != nullptr && !holding.needs->by_source.empty())
    inbox_.Follow(holding.follower, holding.needs, version);
}

void Base::SetAway(uint64_t member, bool away, bool tell_progress) {
  absl::MutexLock lock(&mutex_);
  const auto found = holdings_.find(member);
  if (found == holdings_.end()) return;
  found->second.away = away;
  found->second.tell_progress = tell_progress;
  again_ |= away;
  if (!away) Follow(found->second, passed_);
}

void Base::Leave(uint64_t member, Time until) {
  absl::MutexLock lock(&mutex_);
  const auto found = holdings_.find(member);
  if (found == holdings_.end()) return;
  found->second.away = true;
  found->second.until = until;
}

void Base::Drop(std::optional<uint64_t> member) {
  absl::MutexLock lock(&mutex_);
  DropIf([&](uint64_t its_member, const Holding&) { return !member || its_member == member; });
}

void Base::DropIf(const std::function<bool(uint64_t, const Holding&)>& ended) {
  const size_t dropped = std::erase_if(holdings_, [&](const auto& entry) {
    if (!ended(entry.first, entry.second)) return false;
    inbox_.Unfollow(entry.second.follower);
    return true;
  });
  if (dropped > 0 && holdings_.empty()) source_.SetKept(false);
}

bool Base::claimed() const {
  absl::MutexLock lock(&mutex_);
  return !holdings_.empty();
}

uint64_t Base::passed() const {
  absl::MutexLock lock(&mutex_);
  return passed_;
}

void Base::SetTimeout(Duration timeout) {
  absl::MutexLock lock(&mutex_);
  timeout_ = timeout;
}

void Base::Commit(uint64_t version) {
  absl::MutexLock lock(&mutex_);
  committed_ = version;
}

uint64_t Base::Due() const {
  const uint64_t version = holds_ > 0 ? demanded_ : committed_;
  return version > passed_ || (again_ && version == passed_) ? version : 0;
}

std::shared_ptr<const void> Base::Hold(uint64_t version, const Wait& wait) {
  bool interrupted = false;
  const Interrupt::Watch watch(wait.interrupt, [&](const absl::Status&) {
    absl::MutexLock lock(&mutex_);
    interrupted = true;
  });
  absl::MutexLock lock(&mutex_);
  ++holds_;
  demanded_ = std::max(demanded_, version);
  AwaitUntil(mutex_, wait.deadline,
             [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return interrupted || (!working_ && Due() == 0); });
  return {this, [this](const void*) {
            absl::MutexLock release(&mutex_);
            --holds_;
          }};
}

void Base::CatchUp(uint64_t version, const Wait& wait) {
  {
    absl::MutexLock lock(&mutex_);
    if (holdings_.empty() || version > committed_) return;
  }
  Hold(version, wait);
}

std::optional<Frame> Base::Read(uint64_t piece, uint64_t target) const {
  std::vector<std::shared_ptr<StoredPiece>> copies;
  {
    absl::MutexLock lock(&mutex_);
    for (const auto& [member, holding] : holdings_) {
      if (const auto found = holding.pieces->find(piece); found != holding.pieces->end())
        copies.push_back(found->second);
    }
  }
  for (const std::shared_ptr<StoredPiece>& copy : copies) {
    if (std::optional<Frame> whole = copy->Read(target, Checksummed::kYes)) return whole;
  }
  return std::nullopt;
}

void Base::Run() {
  bool stopped = false;
  const Interrupt::Watch watch(stop_, [&](const absl::Status&) {
    absl::MutexLock lock(&mutex_);
    stopped = true;
  });
  absl::MutexLock lock(&mutex_);
  while (!stopped) {
    AwaitUntil(mutex_, Clock::now() + kBaseTick,
               [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return stopped || Due() != 0; });
    DropIf([now = Clock::now()](uint64_t, const Holding& holding) { return now >= holding.until; });
    const uint64_t version = Due();
    if (version == 0) continue;

    again_ = false;
    working_ = true;
    std::map<uint64_t, Holding> holdings = holdings_;
    const Wait wait{Clock::now() + timeout_, stop_};
    mutex_.Unlock();
    bool sparse = true;
    for (const auto& [member, holding] : holdings) {
      if (holding.needs == nullptr) continue;
      // What is left behind is fetched by the round that needs it, which also reports why it cannot be.
      bool reached = true;
      for (const auto& [source, need] : holding.needs->by_source)
        reached &= Advance(holding, source, version, wait, sparse).ok();
      if (holding.tell_progress) progress_(member, version, reached);
    }
    holdings.clear();
    mutex_.Lock();
    working_ = false;
    passed_ = version;
    // An engine that wakes with a backup of its own can use the last deltas, which are small.
    for (const auto& [member, holding] : holdings_)
      Follow(holding, holding.away && sparse ? version - 1 : version);
  }
}

absl::Status Base::Advance(const Holding& holding, const std::string& source, uint64_t version,
                           const Wait& wait, bool& sparse) {
  const Need& need = holding.needs->by_source.at(source);
  const Peer peer{source, need.supplier};
  std::vector<const Piece*> pieces;
  pieces.reserve(need.pieces.size());
  for (const Piece& piece : need.pieces) pieces.push_back(&piece);
  const auto targets = peer.Describe(account_.sync, version, pieces, /*may_defer=*/false, wait);
  if (!targets.ok()) return targets.status();
  if (targets->fingerprints().empty()) return Unavailable("the source cannot describe the version.");

  std::vector<Peer::Want> wants;
  absl::flat_hash_set<uint64_t> seen;
  for (size_t i = 0; i < pieces.size(); ++i) {
    StoredPiece& stored = *holding.pieces->at(pieces[i]->id);
    const uint64_t target = targets->fingerprints(static_cast<int>(i));
    std::optional<uint64_t> held = stored.fingerprint();
    if (held == target || (!held && !holding.away) || !seen.insert(pieces[i]->id).second) continue;
    const auto frames = inbox_.Take(source, version, pieces[i]->id, held, target, wait, [] {});
    if (frames && CheckRoute(*frames, stored.piece(), stored.width(), held, target).ok()) {
      stored.Advance(*frames, kernels_);
      sparse &= frames->empty() || frames->front().header.encoding != Encoding::kWhole;
    }
    if (held = stored.fingerprint(); held != target)
      wants.push_back({&stored.piece(), stored.width(), held, target});
  }
  RETURN_IF_ERROR(peer.Fetch(account_.sync, version, wants, wait,
                             [&](size_t want, const absl::StatusOr<std::vector<Frame>>& route) {
                               if (route.ok())
                                 holding.pieces->at(wants[want].piece->id)->Advance(*route, kernels_);
                               return route.status();
                             },
                             {}));
  const auto arrived = [&](const Peer::Want& want) {
    return holding.pieces->at(want.piece->id)->fingerprint() == want.target;
  };
  return std::ranges::all_of(wants, arrived) ? absl::OkStatus() : Unavailable("the source lacks a piece.");
}

}  // namespace weightsync
