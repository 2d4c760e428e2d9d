#include "agent/distribute/subscription.h"

#include <cmath>

#include "common/thread.h"

namespace weightsync::distribute {

constexpr std::chrono::milliseconds kFirstRetry(300);
constexpr std::chrono::seconds kLongestRetry(1);
// A stream tells its sender how much room there is, and starts again when that changes by this share.
constexpr double kRoomChange = 1.0 / 16;

Subscription::Subscription(Peers& peers, const Owner& owner, uint64_t lane, Lists lists, uint64_t after)
    : peers_(peers), owner_(owner), lane_(lane), lists_(std::move(lists)) {
  absl::MutexLock lock(&mutex_);
  absl::StatusOr<std::jthread> thread = StartThread("a subscription", [this] { Run(); });
  for (const auto& [key, list] : lists_)
    progress_.emplace(list.first->source(), Progress{after, thread.ok()});
  if (thread.ok()) thread_ = *std::move(thread);
}

void Subscription::Stop() {
  stop_.Raise(absl::CancelledError("its subscription has ended."));
  if (thread_.joinable()) thread_.join();
}

void Subscription::ReconnectIfChanged() {
  const std::optional<std::string> relay = peers_.RelayFor(lane_, /*fresh=*/false, pb::PieceQuery::kWatch);
  const double room = owner_.room();
  absl::ReleasableMutexLock lock(&mutex_);
  const Streams present = streams_;
  // Another stream would send an open version again from its start.
  for (const auto& [source, progress] : progress_) {
    if (progress.live && progress.opened > progress.closed) return;
  }
  lock.Release();
  if (relay != present.relay || std::abs(room - present.room) > kRoomChange)
    present.hang_up->Raise(absl::CancelledError());
}

bool Subscription::Awaits(const std::string& source, uint64_t version) const {
  absl::ReaderMutexLock lock(&mutex_);
  const Progress& progress = progress_.at(source);
  return progress.live && progress.closed < version;
}

void Subscription::Run() {
  std::vector<std::string> sources;
  for (const auto& [source, progress] : progress()) sources.push_back(source);
  while (stop_.status().ok()) {
    const Streams streams{peers_.RelayFor(lane_, /*fresh=*/false, pb::PieceQuery::kWatch), owner_.room()};
    mutex_.Lock();
    streams_ = streams;
    mutex_.Unlock();
    Interrupt& hang_up = *streams.hang_up;
    const Interrupt::Watch watch(stop_, [&](const absl::Status& cause) { hang_up.Raise(cause); });
    ReconnectIfChanged();  // The chain may have changed meanwhile.
    std::vector<std::string> relayed;
    std::vector<std::jthread> threads;
    for (const std::string& source : sources) {
      if (streams.relay && source != *streams.relay) {
        relayed.push_back(source);
      } else if (auto thread = StartThread("a subscription", [&] { FollowTrainer(source, streams); });
                 thread.ok()) {
        threads.push_back(*std::move(thread));
      } else {
        SetLive({source}, false);
      }
    }
    if (const std::optional<std::string>& relay = streams.relay; relay && !relayed.empty()) {
      const absl::Status ended = Watch(*relay, pb::PieceQuery::RELAY, relayed, streams);
      if (hang_up.status().ok()) {
        peers_.NoteResult(*relay, pb::PieceQuery::kWatch, ended.ok() ? Unavailable("it hung up.") : ended);
        peers_.Count(pb::Reason::RELAY);
        SetLive(relayed, true, absl::IsDeadlineExceeded(ended) ? &*relay : nullptr);
      }
    } else {
      while (hang_up.Sleep(transport::kHeartbeat)) ReconnectIfChanged();
    }
    hang_up.Raise(absl::CancelledError());
  }
}

// A trainer node's failures are the next round's to report.
void Subscription::FollowTrainer(const std::string& source, const Streams& streams) {
  Backoff backoff;
  do {
    Watch(source, pb::PieceQuery::TRAINER, {source}, streams).IgnoreError();
    if (!streams.hang_up->status().ok()) return;
    SetLive({source}, false);
  } while (streams.hang_up->Sleep(backoff.Fail(kFirstRetry, kLongestRetry)));
}

absl::Status Subscription::Watch(const std::string& address, pb::PieceQuery::Role role,
                                 const std::vector<std::string>& sources, const Streams& streams) {
  pb::PieceQuery query;
  query.set_role(role);
  int64_t bytes = 0;
  for (const auto& [key, entry] : lists_) {
    const auto& [list, frames] = entry;
    if (!std::ranges::binary_search(sources, list->source())) continue;
    pb::PackedList& packed = *query.add_lists();
    packed.set_key(key);
    packed.set_no_frames(!frames);
    bytes += frames ? list->bytes() : 0;
    if (role == pb::PieceQuery::RELAY) continue;
    packed.set_source(address);
    packed.set_pieces(list->Pack());
  }
  query.mutable_watch()->set_max_bytes(
      streams.room < 1 ? static_cast<int64_t>(streams.room * static_cast<double>(bytes)) : INT64_MAX);
  uint64_t after = UINT64_MAX;
  const auto advance = [&](uint64_t closed, uint64_t opened) {
    absl::MutexLock lock(&mutex_);
    for (const std::string& source : sources) {
      Progress& progress = progress_.at(source);
      progress = {std::max(progress.closed, closed), true, opened != 0 ? opened : progress.opened};
      after = std::min(after, progress.closed);
    }
  };
  advance(owner_.floor(), 0);
  owner_.progressed(nullptr);
  query.set_version(after);
  return peers_.Read(*peers_.Dial(address), address, std::move(query), nullptr,
                     {Time::max(), *streams.hang_up}, [&](pb::PieceBatch&& batch, const Payload& payload) {
                       const uint64_t version = batch.version();
                       if (version != 0) owner_.store(batch, payload);
                       advance(batch.closed() || version == 0 ? version : version - 1, version);
                       if (version != 0) owner_.progressed(nullptr);
                       if (batch.closed() && role == pb::PieceQuery::RELAY)
                         peers_.NoteResult(address, pb::PieceQuery::kWatch, absl::OkStatus());
                       if (version == 0 && role == pb::PieceQuery::RELAY) ReconnectIfChanged();
                       return absl::OkStatus();
                     });
}

void Subscription::SetLive(const std::vector<std::string>& sources, bool live, const std::string* silent) {
  mutex_.Lock();
  for (const std::string& source : sources) progress_.at(source).live = live;
  mutex_.Unlock();
  owner_.progressed(silent);
}

}  // namespace weightsync::distribute
