#include "agent/distribute/peers.h"

#include <algorithm>
#include <atomic>

#include "common/status.h"

namespace weightsync::distribute {

// In idle timeouts, as trying a frozen relay again costs one.
constexpr int kWaitAfterSilence = 10;
constexpr int kLongestWait = 40;

Duration Peers::idle_timeout() const {
  return std::clamp<Duration>(timeout() / 10, 3 * transport::kHeartbeat, std::chrono::seconds(3));
}

void Peers::Count(const FetchStats& stats) const {
  if (stats.damaged_frames > 0) Count(pb::Reason::DAMAGED_FRAME);
  if (stats.passed_over) Count(pb::Reason::RELAY);
  if (!stats.unshared.ok()) Count(pb::Reason::BUDGET);
}

bool Peers::SetChains(const pb::Retain& retain) {
  std::map<uint64_t, pb::Chain> chains;
  for (const pb::Chain& chain : retain.chains()) chains[chain.lane()] = chain;
  const auto same = [](const auto& a, const auto& b) {
    return a.second.SerializeAsString() == b.second.SerializeAsString();
  };
  absl::MutexLock lock(&mutex_);
  if (std::ranges::equal(chains, chains_, same)) return false;
  chains_ = std::move(chains);
  backoffs_.clear();
  return true;
}

pb::Chain Peers::ChainOf(uint64_t lane) const {
  absl::ReaderMutexLock lock(&mutex_);
  const auto found = chains_.find(lane);
  return found == chains_.end() ? pb::Chain() : found->second;
}

std::optional<std::string> Peers::RelayFor(uint64_t lane, bool fresh, pb::PieceQuery::BodyCase kind) const {
  const pb::Chain chain = ChainOf(lane);
  absl::ReaderMutexLock lock(&mutex_);
  for (const std::string& relay : fresh ? chain.upstream() : chain.subscribed()) {
    const auto backoff = backoffs_.find({relay, kind == pb::PieceQuery::kWatch});
    if (backoff == backoffs_.end() || !backoff->second.waiting()) return relay;
  }
  return std::nullopt;
}

void Peers::NoteResult(const std::string& relay, pb::PieceQuery::BodyCase kind, const absl::Status& result) {
  const Duration unit = idle_timeout();
  const bool silent = absl::IsDeadlineExceeded(result);
  absl::MutexLock lock(&mutex_);
  for (const bool watch : {false, true}) {
    // One that answers costs little to try again, and may well serve the other kind of query.
    if (!silent && watch != (kind == pb::PieceQuery::kWatch)) continue;
    Backoff& backoff = backoffs_[{relay, watch}];
    if (result.ok()) {
      backoff.Reset();
    } else if (!backoff.waiting()) {
      backoff.Fail(silent ? kWaitAfterSilence * unit : unit, kLongestWait * unit);
    }
  }
}

absl::Status Peers::Read(transport::Peer& peer, const std::string& address, pb::PieceQuery query, Gpu* gpu,
                         const Wait& wait, const BatchHandler& handler) const {
  query.set_sync(options_.sync);
  std::atomic<Time> heard = Clock::now();
  const auto take = [&](pb::PieceBatch&& batch, const Payload& payload) {
    if (address != self()) options_.meter(batch);
    heard = Time::max();  // The handler's own time does not count.
    absl::Status handled = handler(std::move(batch), payload);
    heard = Clock::now();
    return handled;
  };
  if (query.role() == pb::PieceQuery::TRAINER) return peer.Read(query, gpu, wait, take);
  const Duration limit = idle_timeout();
  Interrupt end;
  const Interrupt::Watch watch(wait.interrupt, [&end](const absl::Status& cause) { end.Raise(cause); });
  const auto watchdog = options_.timer.Every(limit / 4, [&] {
    if (Clock::now() - limit > heard.load())
      end.Raise(Timeout("the agent at ", address, " was silent for ", ToString(limit), "."));
  });
  return peer.Read(query, gpu, {wait.deadline, end}, take);
}

transport::Reading Peers::ReadingOf(const std::string& address, pb::PieceQuery query,
                                    BatchHandler handler) const {
  query.set_sync(options_.sync);
  return {Dial(address), std::move(query),
          [this, local = address == self(), handler = std::move(handler)](pb::PieceBatch&& batch,
                                                                          const Payload& payload) {
            if (!local) options_.meter(batch);
            return handler(std::move(batch), payload);
          }};
}

void Peers::Connect(uint64_t lane, std::span<const std::string> sources, Gpu& gpu, const Wait& wait) const {
  const std::optional<std::string> relay = RelayFor(lane, /*fresh=*/true, pb::PieceQuery::kGet);
  pb::PieceQuery query;
  query.mutable_connect();
  std::vector<transport::Reading> readings;
  for (const std::string& address : relay ? std::span(&*relay, 1) : sources) {
    if (address != self())
      readings.push_back(ReadingOf(address, query, [](auto&&...) { return absl::OkStatus(); }));
  }
  transport::ReadAll(readings, &gpu, wait);
}

}  // namespace weightsync::distribute
