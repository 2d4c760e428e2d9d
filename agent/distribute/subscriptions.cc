#include "agent/distribute/subscriptions.h"

#include "absl/cleanup/cleanup.h"
#include "agent/transport/batches.h"
#include "common/status.h"

namespace weightsync::distribute {

Subscriptions::Subscriptions(Account account, Peers& peers, PieceCache& cache, ManifestCache& manifests)
    : account_(std::move(account)),
      peers_(peers),
      cache_(cache),
      manifests_(manifests),
      owner_{std::bind_front(&Subscriptions::Store, this),
             std::bind_front(&Subscriptions::NoteProgress, this),
             [this] {
               const auto room = static_cast<double>(account_.ledger.CacheRoom(account_.sync));
               return std::min(1.0, room / static_cast<double>(std::max<int64_t>(whole_bytes_, 1)));
             },
             [this] { return floor_.load(); }} {}

Subscriptions::~Subscriptions() {
  absl::MutexLock changing(&changing_);
  followers_.clear();
  Resubscribe();
}

void Subscriptions::Follow(uint64_t follower, const std::shared_ptr<const Interest>& interest,
                           uint64_t version) {
  absl::MutexLock changing(&changing_);
  const bool same = std::exchange(followers_[follower], {interest, version}).interest == interest;
  if (interest == nullptr) followers_.erase(follower);
  if (interest == nullptr && same) return;
  uint64_t floor = UINT64_MAX;
  for (const auto& [id, other] : followers_) floor = std::min(floor, other.version);
  if (!followers_.empty()) floor_ = floor;
  if (!same) Resubscribe();
  absl::MutexLock lock(&mutex_);
  Trim();
}

void Subscriptions::OnChainsChanged() {
  absl::MutexLock changing(&changing_);
  Resubscribe();
  absl::ReaderMutexLock lock(&mutex_);
  for (const auto& [lane, subscription] : subscriptions_) subscription->ReconnectIfChanged();
}

void Subscriptions::Resubscribe() {
  std::multimap<uint64_t, const Interest*> lanes;
  for (const auto& [id, follower] : followers_)
    lanes.emplace(follower.interest->lane, follower.interest.get());
  // Lanes that have the same relays share a subscription, so that a piece of several comes once.
  std::map<std::vector<std::string>, uint64_t> first_lanes;
  std::map<uint64_t, Subscription::Lists> wanted;
  int64_t bytes = 0;
  for (const auto& [lane, interest] : lanes) {
    if (interest->lists.empty() && interest->twins.empty()) continue;
    const pb::Chain chain = peers_.ChainOf(lane);
    const std::vector<std::string> relays(chain.subscribed().begin(), chain.subscribed().end());
    Subscription::Lists& lists = wanted[first_lanes.try_emplace(relays, lane).first->second];
    for (const auto& list : interest->twins) lists.try_emplace(list->key(), list, false);
    for (const auto& list : interest->lists) {
      if (!std::exchange(lists[list->key()], {list, true}).second)
        bytes += list->bytes() + list->size() * delta::WholeFrameBytes(0);
    }
  }
  whole_bytes_ = bytes;
  // Past one whole copy of the pieces, older versions cost more to keep than to fetch again.
  cache_.prefetched().SetCapacity(bytes);

  std::vector<Subscription*> ended;
  mutex_.ReaderLock();
  const bool first = subscriptions_.empty();
  for (const auto& [lane, subscription] : subscriptions_) {
    const auto found = wanted.find(lane);
    if (found != wanted.end() && found->second == subscription->lists()) {
      wanted.erase(found);
    } else {
      ended.push_back(subscription.get());
    }
  }
  mutex_.ReaderUnlock();
  for (Subscription* subscription : ended) subscription->Stop();
  absl::MutexLock lock(&mutex_);
  ++news_;
  std::erase_if(subscriptions_,
                [&](const auto& entry) { return std::ranges::count(ended, entry.second.get()) > 0; });
  if (first && !wanted.empty()) changes_.Rewind((dropped_ = floor_) + 1);
  for (auto& [lane, lists] : wanted)
    subscriptions_[lane] =
        std::make_unique<Subscription>(peers_, owner_, lane, std::move(lists), changes_.closed());
  CloseVersions();  // One that has ended may have been the slowest.
}

void Subscriptions::Store(pb::PieceBatch& batch, const Payload& payload) {
  const uint64_t version = batch.version();
  for (pb::Manifest& manifest : *batch.mutable_manifests())
    manifests_.Add(version, std::make_shared<const pb::Manifest>(std::move(manifest)));
  std::vector<uint64_t> stored;
  for (const pb::Delivery& delivery : batch.deliveries()) {
    for (const std::string_view frame : transport::FramesOf(delivery, payload)) {
      // A frame that is damaged, or that there is no room for, is fetched again by the round.
      const absl::StatusOr<delta::FrameHeader> header = delta::CheckFrame(frame);
      if (!header.ok()) peers_.Count(pb::Reason::DAMAGED_FRAME);
      if (header.ok() && cache_.prefetched().Add(version, *header, frame).ok())
        stored.push_back(header->label.piece);
    }
  }
  changes_.Record(version, stored);
  absl::MutexLock lock(&mutex_);
  if (batch.has_fallback()) fallback_ = {batch.fallback(), version};
  if (version <= dropped_) cache_.prefetched().DropThrough(version);
}

void Subscriptions::NoteProgress(const std::string* silent) {
  absl::MutexLock lock(&mutex_);
  ++news_;
  CloseVersions();
  if (silent != nullptr) silent_ = {*silent, changes_.closed()};
}

void Subscriptions::CloseVersions() {
  uint64_t closed = UINT64_MAX;
  for (const auto& [lane, subscription] : subscriptions_) {
    for (const auto& [source, progress] : subscription->progress())
      closed = std::min(closed, progress.closed);
  }
  if (!subscriptions_.empty()) changes_.CloseThrough(closed);
}

void Subscriptions::Trim() {
  dropped_ = floor_;
  for (const auto& [stream, sent] : served_) dropped_ = std::min(dropped_, sent);
  cache_.prefetched().DropThrough(subscriptions_.empty() ? UINT64_MAX : dropped_);
}

uint64_t Subscriptions::Prefetched(uint64_t version) const {
  absl::ReaderMutexLock lock(&mutex_);
  for (const auto& [lane, subscription] : subscriptions_) {
    for (const auto& [source, progress] : subscription->progress()) {
      if (progress.live) version = std::min(version, progress.closed);
    }
  }
  return version;
}

absl::Status Subscriptions::Await(Search& search, const PieceList& list, Time until,
                                  absl::FunctionRef<bool()> find) const {
  while (true) {
    mutex_.ReaderLock();
    const uint64_t seen = news_;
    const bool coming = std::ranges::any_of(subscriptions_, [&](const auto& entry) {
      return entry.second->lists().contains(list.key()) &&
             entry.second->Awaits(list.source(), search.version.number);
    });
    mutex_.ReaderUnlock();
    if (find() || !coming || Clock::now() >= until) return absl::OkStatus();
    RETURN_IF_ERROR(search.wait.interrupt.status());
    RETURN_IF_ERROR(search.idle());
    absl::ReaderMutexLock lock(&mutex_);
    AwaitUntil(mutex_, std::min(until, Clock::now() + transport::kHeartbeat / 8),
               [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return news_ != seen; });
  }
}

absl::Status Subscriptions::Describe(Search& search, std::span<ManifestRequest* const> requests) {
  // Long enough to pass a silent relay over.
  const Time until =
      std::min(Clock::now() + 2 * peers_.idle_timeout(), ProgressDeadline(1, search.wait.deadline).due());
  for (ManifestRequest* request : requests) {
    RETURN_IF_ERROR(Await(search, *request->list, until, [&] {
      return (request->manifest = manifests_.Find(search.version.number, *request->list)) != nullptr;
    }));
  }
  return absl::OkStatus();
}

absl::Status Subscriptions::Get(Search& search, Requests requests, Handler handler) {
  ProgressDeadline progress(requests.size(), search.wait.deadline);
  const PieceList* settled = nullptr;  // Nothing more will come for this list.
  for (PieceRequest* request : requests) {
    if (!request->target || request->list->source() == peers_.self()) continue;
    std::optional<std::vector<Frame>> route;
    const auto find = [&] {
      return (route = cache_.prefetched().Replay(request->id(), request->held, request->target.value_or(0)))
          .has_value();
    };
    if (!find() && request->list != settled) {
      RETURN_IF_ERROR(Await(search, *request->list, progress.due(), find));
      if (!route) settled = request->list;
    }
    if (route) RETURN_IF_ERROR(handler(*request, {*std::move(route)}));
    progress.Count();
  }
  return absl::OkStatus();
}

PieceLists Subscriptions::Covering(const pb::PieceQuery& query) const {
  PieceLists lists;
  for (const pb::PackedList& asked : query.lists()) {
    const auto has = std::ranges::find_if(
        subscriptions_, [&](const auto& entry) { return entry.second->lists().contains(asked.key()); });
    if (has == subscriptions_.end()) return {};
    lists.push_back(has->second->lists().at(asked.key()).first);
  }
  return lists;
}

absl::Status Subscriptions::Serve(const pb::PieceQuery& query, const Wait& wait,
                                  const BatchHandler& handler) {
  absl::Status uncovered = Unavailable("it does not follow those pieces.");
  PieceLists held;
  {
    // The coordinator names a relay as it answers that node's ranks, which subscribe a moment later.
    const Time until = Clock::now() + peers_.idle_timeout() / 2;
    absl::MutexLock lock(&mutex_);
    while ((held = Covering(query)).empty()) {
      if (!AwaitUntil(mutex_, until,
                      [&, seen = news_]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return news_ != seen; }) ||
          Clock::now() >= until)
        return uncovered;
    }
    // The subscriber's rounds fetch whatever has been dropped here since its version.
    served_[&query] = query.version();
  }
  const absl::Cleanup leave = [&] {
    absl::MutexLock lock(&mutex_);
    served_.erase(&query);
    Trim();
  };
  const auto frames = [this](const PieceList& list, uint32_t index, uint64_t version,
                             transport::BatchBuilder& builder, pb::Delivery& out) {
    if (const std::optional<Frame> frame = cache_.prefetched().Find(version, list.id(index)))
      builder.Add({&*frame, 1}, out);
  };
  const auto manifest = [this](const PieceList& list, uint64_t version) {
    const std::shared_ptr<const pb::Manifest> found = manifests_.Find(version, list);
    return found == nullptr ? std::nullopt : std::optional(*found);
  };
  const auto check = [&](uint64_t sent) {
    const Time since = Clock::now() - peers_.stall_timeout();
    absl::MutexLock lock(&mutex_);
    if (std::exchange(served_[&query], sent) != sent) Trim();
    for (const auto& [lane, subscription] : subscriptions_) {
      for (const auto& [source, progress] : subscription->progress()) {
        if (!progress.live || progress.heard < since) return Unavailable("nothing is reaching it.");
      }
    }
    return Covering(query).empty() ? uncovered : absl::OkStatus();
  };
  std::vector<const PieceList*> lists;
  for (const auto& list : held) lists.push_back(list.get());
  return transport::ServeWatch({changes_, frames, manifest, check, peers_.outgoing()}, query, lists, wait,
                               handler);
}

}  // namespace weightsync::distribute
