#include "agent/sync/feed.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "agent/sync/parcels.h"
#include "common/status.h"

namespace weightsync {
namespace {

constexpr std::chrono::milliseconds kFeedRetryDelay(500);
// In patiences. Trying a frozen feeder again costs one.
constexpr int kShunFor = 10;

}  // namespace

std::vector<std::string> FeedersOf(const Feeders& feeders, uint64_t lane) {
  const auto found = feeders.find(lane);
  return found == feeders.end() ? std::vector<std::string>() : found->second;
}

Feed::Feed(const FeedContext& context, FrameLog& frames, std::shared_ptr<Supplier> source, uint64_t begun,
           std::map<uint64_t, pb::FeedRequest>&& strands, const Feeders& feeders)
    : context_(context), frames_(frames), source_(std::move(source)), begun_(begun), progress_{begun} {
  for (auto& [lane, request] : strands) {
    for (const pb::Piece& piece : request.pieces()) pieces_.insert(Piece(piece).id);
    strands_.push_back({lane, std::move(request), FeedersOf(feeders, lane), begun});
  }
  for (Strand& strand : strands_) threads_.emplace_back([this, &strand] { Run(strand); });
}

void Feed::Stop() {
  stop_.Raise(absl::CancelledError("its feed has ended."));
  for (std::jthread& thread : threads_) {
    if (thread.joinable()) thread.join();
  }
}

void Feed::SetFeeders(const Feeders& feeders) {
  std::vector<std::shared_ptr<Interrupt>> hang_ups;
  mutex_.Lock();
  for (Strand& strand : strands_) {
    strand.feeders = FeedersOf(feeders, strand.lane);
    strand.shunned.clear();
    if (strand.hang_up != nullptr && strand.ShouldMove()) hang_ups.push_back(strand.hang_up);
  }
  mutex_.Unlock();
  for (const std::shared_ptr<Interrupt>& hang_up : hang_ups) hang_up->Raise(absl::CancelledError());
}

std::string Feed::Bypassed(uint64_t after) const {
  absl::ReaderMutexLock lock(&mutex_);
  if (silent_.empty() || silent_after_ < after) return "";
  return absl::StrCat("The relay at ", silent_, " fell silent, and was passed over.");
}

std::string Feed::Strand::Choose() const {
  for (const std::string& candidate : feeders) {
    const auto shunning = shunned.find(candidate);
    const bool usable = shunning == shunned.end() || shunning->second.until < Clock::now() ||
                        shunning->second.through < passed;
    if (usable && candidate != request.source()) return candidate;
  }
  return "";
}

// Another stream would send an open version again from its start.
bool Feed::Strand::ShouldMove() const { return opened <= passed && Choose() != feeder; }

void Feed::Run(Strand& strand) {
  for (Duration delay = {}; stop_.Sleep(delay);) {
    mutex_.Lock();
    Pass(strand, reached_);
    const std::string feeder = strand.feeder = strand.Choose();
    const std::shared_ptr<Interrupt> hang_up = strand.hang_up = std::make_shared<Interrupt>();
    SetLive(strand, true);
    strand.request.set_after_version(strand.passed);
    mutex_.Unlock();

    const Interrupt::Watch watch(stop_, [&](const absl::Status& cause) { hang_up->Raise(cause); });
    bool moving = false;
    const auto stage = [&](pb::Parcel&& parcel, const Cargo&) {
      Stage(strand, parcel);
      absl::MutexLock lock(&mutex_);
      moving = strand.ShouldMove();
      return moving ? absl::CancelledError() : absl::OkStatus();
    };
    // The source's failures are the next fetch's to report.
    const absl::Status ended = (feeder.empty() ? source_ : context_.dial(feeder))
                                   ->Feed(strand.request, {Time::max(), *hang_up}, stage);
    moving |= !hang_up->status().ok();

    const Time until = feeder.empty() ? Time() : Clock::now() + kShunFor * context_.patience();
    absl::MutexLock lock(&mutex_);
    SetLive(strand, stop_.status().ok() && (moving || !feeder.empty()));
    delay = strand.live ? Duration() : kFeedRetryDelay;
    if (!strand.live || moving || std::ranges::find(strand.feeders, feeder) == strand.feeders.end()) continue;
    // One that answers costs little to try, and most often lacks only the versions that it is past.
    const bool silent = absl::IsDeadlineExceeded(ended);
    strand.shunned[feeder] = {until, silent ? UINT64_MAX : strand.passed};
    if (silent) std::tie(silent_, silent_after_) = std::tie(feeder, strand.passed);
    context_.count("relay");
  }
  absl::MutexLock lock(&mutex_);
  SetLive(strand, false);
}

void Feed::SetLive(Strand& strand, bool live) {
  strand.live = live;
  progress_.live = std::ranges::all_of(strands_, &Strand::live);
}

void Feed::Pass(Strand& strand, uint64_t version) {
  strand.passed = std::max(strand.passed, version);
  const uint64_t passed = std::ranges::min_element(strands_, {}, &Strand::passed)->passed;
  if (passed <= progress_.passed) return;
  staged_.Add(passed);
  staged_.CloseThrough(passed);
  staged_.Trim(dropped_, {});
  progress_.passed = passed;
}

void Feed::Stage(Strand& strand, const pb::Parcel& parcel) {
  std::vector<Journal::Entry> changes;
  for (const pb::Delivery& delivery : parcel.deliveries()) {
    for (const std::string_view frame : SplitFrames(delivery)) {
      // A frame that is damaged, or that there is no room for, is fetched again by the round.
      const absl::StatusOr<FrameHeader> header = CheckFrame(frame);
      if (!header.ok()) context_.count("damaged_frame");
      if (!header.ok() || !frames_.Add(parcel.version(), *header, frame).ok()) continue;
      const FrameLabel& label = header->label;
      changes.push_back({label.piece, label.result,
                         label.base != 0 ? std::optional(label.base) : std::nullopt, /*changed=*/true});
    }
  }
  absl::MutexLock lock(&mutex_);
  strand.heard = Clock::now();
  if (IsIdle(parcel)) return;
  ++progress_.parcels;
  if (parcel.version() == 0) return;
  if (parcel.version() <= dropped_) frames_.DropThrough(parcel.version());
  strand.opened = std::max(strand.opened, parcel.version());
  if (parcel.version() > progress_.passed) staged_.Add(parcel.version());
  staged_.Record(parcel.version(), changes);
  Pass(strand, parcel.version() - (parcel.closed() ? 0 : 1));
}

uint64_t Feed::Reach(uint64_t version) {
  absl::MutexLock lock(&mutex_);
  reached_ = version;
  for (const auto& [stream, sent] : relayed_) version = std::min(version, sent);
  dropped_ = version;
  staged_.Trim(version, {});
  return version;
}

Feed::Progress Feed::progress() const {
  absl::ReaderMutexLock lock(&mutex_);
  return progress_;
}

bool Feed::AwaitNews(const Progress& seen, const Wait& wait) const {
  bool interrupted = false;
  const Interrupt::Watch watch(wait.interrupt, [&](const absl::Status&) {
    absl::MutexLock lock(&mutex_);
    interrupted = true;
  });
  absl::MutexLock lock(&mutex_);
  return AwaitUntil(mutex_, wait.deadline,
                    [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return interrupted || progress_ != seen; }) &&
         !interrupted;
}

bool Feed::Covers(const pb::FeedRequest& request) const {
  return std::ranges::all_of(request.pieces(),
                             [&](const pb::Piece& piece) { return pieces_.contains(Piece(piece).id); });
}

absl::Status Feed::Relay(const pb::FeedRequest& request, const Wait& wait, const ParcelHandler& handler,
                         const std::function<void()>& moved) {
  {
    absl::MutexLock lock(&mutex_);
    if (request.after_version() < std::max(dropped_, begun_))
      return Unavailable("it no longer has the versions after ", request.after_version(), ".");
    relayed_[&request] = request.after_version();
  }
  const absl::Cleanup leave = [&] {
    mutex_.Lock();
    relayed_.erase(&request);
    mutex_.Unlock();
    moved();
  };
  const auto resolve = [&](const Piece& piece, const Journal::Entry& change, pb::Delivery& out) {
    if (const auto route = frames_.Replay(piece.id, change.base, change.fingerprint)) Deliver(*route, out);
  };
  const auto check = [&](uint64_t sent) {
    RETURN_IF_ERROR(stop_.status());
    mutex_.Lock();
    const bool further = std::exchange(relayed_[&request], sent) != sent;
    const Time heard = std::ranges::min_element(strands_, {}, &Strand::heard)->heard;
    const bool live = progress_.live;
    mutex_.Unlock();
    if (further) moved();
    const bool fed = live && Clock::now() < heard + RelayGrace(context_.patience());
    return fed ? absl::OkStatus() : Unavailable("nothing is reaching it.");
  };
  return ServeFeed({staged_, resolve, check}, request, wait, handler);
}

}  // namespace weightsync
