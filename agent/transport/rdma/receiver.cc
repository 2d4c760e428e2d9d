#include <algorithm>
#include <cstring>
#include <optional>

#include "agent/transport/rdma/link_end.h"
#include "common/text.h"

namespace weightsync::transport::rdma {
namespace {

// A shorter read costs more to start than another rail saves.
constexpr int64_t kLeastStripe = 64 << 10;
// Far more than a session has in flight.
constexpr size_t kMostOffers = 1024;
// A sender that closes its endpoints breaks reads before its session can say that nothing is at fault.
constexpr Duration kWaitForVerdict = std::chrono::milliseconds(250);
// The reads of an ended link nearly always finish at once, which spares the endpoints.
constexpr Duration kWaitForReads = std::chrono::seconds(1);
// Once one lane has passed its test, a rail that is down must not hold up the link for long.
constexpr Duration kWaitForOtherLanes = std::chrono::seconds(2);
constexpr Duration kShortestRetry = std::chrono::microseconds(50);
constexpr Duration kLongestRetry = std::chrono::milliseconds(100);

class Receiver final : public LinkEnd {
 public:
  using LinkEnd::LinkEnd;

 private:
  struct Lane {
    Rail* rail;
    std::shared_ptr<Rail::Peer> peer;
    std::string sender_device;
    pb::RdmaPlace test;
    bool test_started = false;
    std::optional<absl::Status> tested;
    std::optional<Time> refused_since;  // The provider has taken no read since then.
    Time retry_at;
  };
  // An offer, which is for the move at the same place in `moves_`.
  struct Pull {
    pb::RdmaOffer offer;
    int64_t started = 0;  // Bytes.
    int64_t arrived = 0;
  };
  using Finished = std::function<void(const absl::Status&)>;

  absl::Status OnBegin() override {
    pb::RdmaNote note;
    note.mutable_hello()->set_provider(endpoints()->provider());
    for (const std::unique_ptr<Rail>& rail : endpoints()->rails())
      DescribeRail(*rail, *note.mutable_hello()->add_rails());
    Tell(note);
    return absl::OkStatus();
  }

  absl::Status OnNote(pb::RdmaNote& note) override {
    if (note.has_lanes() && lanes_.empty()) return AddLanes(note.lanes());
    if (!note.has_offer() || !ready()) return Malformed("is out of place");
    const pb::RdmaOffer& offer = note.offer();
    if (offer.bytes() < 0 || offer.places_size() != (offer.bytes() == 0 ? 0 : std::ssize(lanes_)))
      return Malformed("does not say where its bytes are");
    if (pulls_.size() == kMostOffers) return Malformed("offers more than was asked for");
    pulls_.push_back({std::move(*note.mutable_offer())});
    return absl::OkStatus();
  }

  absl::Status AddLanes(const pb::RdmaLanes& lanes) {
    if (lanes.lanes().empty() || lanes.lanes_size() > 2 * kMostRails ||
        lanes.test_bytes().size() != kTestBytes)
      return Malformed("has no lanes to test, or too many");
    for (const pb::RdmaLanes::Lane& lane : lanes.lanes()) {
      if (lane.receiver_rail() >= endpoints()->rails().size()) return Malformed("names an unknown rail");
      Rail& rail = *endpoints()->rails()[lane.receiver_rail()];
      const absl::StatusOr<std::shared_ptr<Rail::Peer>> peer = rail.AddPeer(lane.sender_rail().address());
      lanes_.push_back(
          {&rail, peer.value_or(nullptr), Clipped(lane.sender_rail().device(), 64), lane.test()});
      if (!peer.ok()) lanes_.back().tested = peer.status();
    }
    ASSIGN_OR_RETURN(test_page_, endpoints()->MapTestPage());
    test_bytes_ = lanes.test_bytes();
    test_began_ = Clock::now();
    test_deadline_ = test_began_ + patience_;
    return absl::OkStatus();
  }

  absl::StatusOr<Time> OnAdvance(Time now) override {
    if (!failure_.ok()) return now < fail_at_ ? absl::StatusOr<Time>(fail_at_) : failure_;
    wake_at_ = Time::max();
    if (!ready() && !lanes_.empty()) RETURN_IF_ERROR(Test(now));
    for (size_t i = 0; i < std::min(pulls_.size(), moves_.size()); ++i)
      RETURN_IF_ERROR(StartStripes(pulls_[i], moves_[i].payload, now));
    while (!pulls_.empty() && !moves_.empty() && pulls_.front().arrived == pulls_.front().offer.bytes()) {
      pb::RdmaNote note;
      note.mutable_release();
      Tell(note);
      pulls_.pop_front();
      FinishOldestMove();
    }
    return wake_at_;
  }

  // A lane that hangs is safe to leave out: its read holds the test page, which is used for nothing else.
  absl::Status Test(Time now) {
    bool waiting = false;
    for (size_t i = 0; i < lanes_.size(); ++i) {
      Lane& lane = lanes_[i];
      if (!lane.tested && !lane.test_started && IsFree(lane, now)) StartTest(i, now);
      if (!lane.tested && now >= test_deadline_) lane.tested = Timeout("it did not finish in time.");
      waiting |= !lane.tested;
    }
    if (!waiting) return KeepLanesThatPassed();
    wake_at_ = std::min(wake_at_, test_deadline_);
    return absl::OkStatus();
  }

  void StartTest(size_t index, Time now) {
    const int64_t offset = static_cast<int64_t>(index) * kTestBytes;
    const Finished finished = [this, index, offset](const absl::Status& status) {
      if (ready()) return;
      const bool wrong =
          status.ok() && std::memcmp(test_page_.get() + offset, test_bytes_.data(), kTestBytes) != 0;
      lanes_[index].tested = wrong ? Unavailable("it brought the wrong bytes.") : status;
      if (wrong || !status.ok()) return;
      const Time passed = Clock::now();
      test_deadline_ = std::min(test_deadline_, passed + kWaitForOtherLanes + 4 * (passed - test_began_));
    };
    Lane& lane = lanes_[index];
    const absl::StatusOr<bool> started =
        Read(lane, lane.test, 0, test_page_, {offset, kTestBytes}, finished, now);
    lane.test_started = started.value_or(false);
    if (!started.ok()) lane.tested = started.status();
  }

  absl::Status KeepLanesThatPassed() {
    pb::RdmaNote note;
    std::vector<Lane> passed;
    std::vector<Rail*> rails;
    absl::Status left_out;
    for (size_t i = 0; i < lanes_.size(); ++i) {
      const Lane& lane = lanes_[i];
      if (const absl::Status result = lane.tested.value_or(absl::OkStatus()); !result.ok()) {
        left_out.Update(Prefixed(absl::StrCat("the test read on ", lane.rail->device().name,
                                              " from the peer's ", Quoted(lane.sender_device), " failed"),
                                 result));
        continue;
      }
      note.mutable_tested()->add_lanes(i);
      rails.push_back(passed.emplace_back(lane).rail);
    }
    if (passed.empty()) return left_out;
    lanes_ = std::move(passed);
    test_page_ = nullptr;
    Degrade(left_out);
    Tell(note);
    BecomeReady(rails);
    return absl::OkStatus();
  }

  absl::Status StartStripes(Pull& pull, const Payload& payload, Time now) {
    const int64_t total = pull.offer.bytes();
    if (total != payload.host_bytes)
      return Unavailable("the peer offered ", total, " bytes by RDMA for a batch of ", payload.host_bytes,
                         ".");
    const int64_t stripe = memory::RoundUp(total / std::ssize(lanes_) + 1, kLeastStripe);
    while (pull.started < total) {
      const std::optional<size_t> index = FreestLane(now);
      if (!index) break;
      Lane& lane = lanes_[*index];
      const ByteRange range{pull.started,
                            std::min({stripe, total - pull.started, lane.rail->largest_read()})};
      const Finished finished = [this, &pull, range](const absl::Status& status) {
        if (status.ok()) pull.arrived += range.bytes;
        if (failure_.ok() && !status.ok()) fail_at_ = Clock::now() + std::min(kWaitForVerdict, patience_ / 4);
        failure_.Update(status);
      };
      const pb::RdmaPlace& place = pull.offer.places(static_cast<int>(*index));
      ASSIGN_OR_RETURN(const bool started,
                       Read(lane, place, range.offset, payload.host, range, finished, now));
      if (started) pull.started += range.bytes;
    }
    return absl::OkStatus();
  }

  // A slow rail gets fewer stripes. Equals take turns, so that small moves spread too.
  std::optional<size_t> FreestLane(Time now) {
    std::optional<size_t> freest;
    for (size_t step = 1; step <= lanes_.size(); ++step) {
      const size_t i = (last_lane_ + step) % lanes_.size();
      if (IsFree(lanes_[i], now) && (!freest || lanes_[i].peer->reads < lanes_[*freest].peer->reads))
        freest = i;
    }
    last_lane_ = freest.value_or(last_lane_);
    return freest;
  }

  bool IsFree(const Lane& lane, Time now) {
    if (now < lane.retry_at) wake_at_ = std::min(wake_at_, lane.retry_at);
    return now >= lane.retry_at && lane.rail->HasRoom(*lane.peer);
  }

  // Starts to read into `range` of `buffer`, from `skipped` bytes past `place`. False if it must be tried
  // again.
  absl::StatusOr<bool> Read(Lane& lane, const pb::RdmaPlace& place, int64_t skipped, const Bytes& buffer,
                            ByteRange range, const Finished& finished, Time now) {
    ASSIGN_OR_RETURN(const Region region, Register(*lane.rail, buffer, range.offset + range.bytes));
    const auto unless_ended = [self = shared_from_this(), reads = reads_,
                               finished](const absl::Status& status) {
      reads->failed |= !status.ok();
      if (self->endpoints() != nullptr) finished(status);
    };
    ASSIGN_OR_RETURN(const bool started, lane.rail->Start({lane.peer, place.address() + skipped, place.key(),
                                                           buffer, range.offset, range.bytes, unless_ended},
                                                          region.descriptor));
    if (started) {
      lane.refused_since.reset();
      return true;
    }
    // Each try at a peer that is not there makes a new connection, so the tries grow further apart.
    const Time since = lane.refused_since.emplace(lane.refused_since.value_or(now));
    lane.retry_at = now + std::clamp((now - since) / 4, kShortestRetry, kLongestRetry);
    wake_at_ = std::min(wake_at_, lane.retry_at);
    return false;
  }

  // Each read holds its own buffer. After a hang, the next link to this peer must not get the same
  // connection.
  void OnEnd(const absl::Status& cause) override {
    const Time now = Clock::now();
    if (absl::IsDeadlineExceeded(cause) && !lanes_.empty()) endpoints()->Retire(now + patience_);
    endpoints()->AwaitReads(std::exchange(reads_, nullptr), now + std::min(kWaitForReads, patience_),
                            now + patience_);
    lanes_.clear();
    pulls_.clear();
    test_page_ = nullptr;
  }

  std::vector<Lane> lanes_;
  size_t last_lane_ = 0;
  Bytes test_page_;
  std::string test_bytes_;
  Time test_began_;
  Time test_deadline_;
  std::deque<Pull> pulls_;  // Reads point to them, and a deque moves none.
  std::shared_ptr<Endpoints::Reads> reads_ = std::make_shared<Endpoints::Reads>();
  absl::Status failure_;
  Time fail_at_;
  Time wake_at_;
};

}  // namespace

std::shared_ptr<LinkEnd> MakeReceiver(LinkEnd::Setup setup) {
  return std::make_shared<Receiver>(std::move(setup));
}

}  // namespace weightsync::transport::rdma
