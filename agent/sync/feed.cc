#include "agent/sync/feed.h"

#include "absl/cleanup/cleanup.h"
#include "agent/sync/parcels.h"
#include "common/status.h"

namespace weightsync {
namespace {

constexpr std::chrono::milliseconds kFeedRetryDelay(500);
// In patiences. Trying a frozen feeder again costs one.
constexpr int kShunFor = 10;

}  // namespace

Feed::Feed(const FeedContext& context, FrameLog& frames, std::shared_ptr<Supplier> source,
           pb::FeedRequest request, std::vector<std::string> feeders)
    : context_(context),
      frames_(frames),
      source_(std::move(source)),
      request_(std::move(request)),
      progress_{begun_},
      opened_(begun_),
      feeders_(std::move(feeders)) {
  for (const pb::Piece& piece : request_.pieces()) pieces_.insert(Piece(piece).id);
  thread_ = std::jthread([this] { Run(); });
}

void Feed::Stop() {
  stop_.Raise(absl::CancelledError("its feed has ended."));
  if (thread_.joinable()) thread_.join();
}

void Feed::SetFeeders(std::vector<std::string> feeders) {
  mutex_.Lock();
  feeders_ = std::move(feeders);
  shunned_.clear();
  const std::shared_ptr<Interrupt> hang_up = ShouldMove() ? hang_up_ : nullptr;
  mutex_.Unlock();
  if (hang_up != nullptr) hang_up->Raise(absl::CancelledError());
}

std::string Feed::Choose() const {
  for (const std::string& feeder : feeders_) {
    const auto shunned = shunned_.find(feeder);
    const bool usable = shunned == shunned_.end() || shunned->second.until < Clock::now() ||
                        shunned->second.through < progress_.passed;
    if (usable && feeder != request_.source()) return feeder;
  }
  return "";
}

// Another stream would send an open version again from its start.
bool Feed::ShouldMove() const { return opened_ <= progress_.passed && Choose() != feeder_; }

void Feed::Run() {
  for (Duration delay = {}; stop_.Sleep(delay);) {
    mutex_.Lock();
    Pass(reached_);
    const std::string feeder = feeder_ = Choose();
    const std::shared_ptr<Interrupt> hang_up = hang_up_ = std::make_shared<Interrupt>();
    progress_.live = true;
    request_.set_after_version(progress_.passed);
    mutex_.Unlock();

    const Interrupt::Watch watch(stop_, [&](const absl::Status& cause) { hang_up->Raise(cause); });
    bool moving = false;
    const auto stage = [&](pb::Parcel&& parcel, const Cargo&) {
      Stage(parcel);
      absl::MutexLock lock(&mutex_);
      moving = ShouldMove();
      return moving ? absl::CancelledError() : absl::OkStatus();
    };
    // The source's failures are the next fetch's to report.
    const absl::Status ended =
        (feeder.empty() ? source_ : context_.dial(feeder))->Feed(request_, {Time::max(), *hang_up}, stage);
    moving |= !hang_up->status().ok();

    const Time until = feeder.empty() ? Time() : Clock::now() + kShunFor * context_.patience();
    absl::MutexLock lock(&mutex_);
    progress_.live = stop_.status().ok() && (moving || !feeder.empty());
    delay = progress_.live ? Duration() : kFeedRetryDelay;
    if (!progress_.live || moving || std::ranges::find(feeders_, feeder) == feeders_.end()) continue;
    // One that answers costs little to try, and most often lacks only the versions that it is past.
    shunned_[feeder] = {until, absl::IsDeadlineExceeded(ended) ? UINT64_MAX : progress_.passed};
    context_.count("relay");
  }
  absl::MutexLock lock(&mutex_);
  progress_.live = false;
}

void Feed::Open(uint64_t version) {
  if (version <= opened_) return;
  opened_ = version;
  staged_.Open(version);
}

void Feed::Pass(uint64_t version) {
  if (version <= progress_.passed) return;
  Open(version);
  staged_.CloseThrough(version);
  staged_.Trim(dropped_, {});
  progress_.passed = version;
}

void Feed::Stage(const pb::Parcel& parcel) {
  std::vector<Journal::Entry> changes;
  for (const pb::Delivery& delivery : parcel.deliveries()) {
    for (const std::string& frame : delivery.frames()) {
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
  heard_ = Clock::now();
  if (IsIdle(parcel)) return;
  ++progress_.parcels;
  if (parcel.version() == 0) return;
  if (parcel.version() <= dropped_) frames_.DropThrough(parcel.version());
  Open(parcel.version());
  staged_.Record(parcel.version(), changes);
  Pass(parcel.version() - (parcel.closed() ? 0 : 1));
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
    const Time heard = heard_;
    const bool live = progress_.live;
    mutex_.Unlock();
    if (further) moved();
    const bool fed = live && Clock::now() < heard + RelayGrace(context_.patience());
    return fed ? absl::OkStatus() : Unavailable("nothing is reaching it.");
  };
  return ServeFeed({staged_, resolve, check}, request, wait, handler);
}

}  // namespace weightsync
