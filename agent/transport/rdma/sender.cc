#include "agent/transport/rdma/link_end.h"
#include "common/text.h"

namespace weightsync::transport::rdma {
namespace {

class Sender final : public LinkEnd {
 public:
  using LinkEnd::LinkEnd;

 private:
  struct Lane {
    Rail* rail;
    std::shared_ptr<Rail::Peer> reader;  // EFA answers only a reader whose address it knows.
  };

  absl::Status OnNote(pb::RdmaNote& note) override {
    if (note.has_hello() && lanes_.empty()) return Pair(note.hello());
    if (note.has_tested() && !lanes_.empty() && !ready()) return KeepLanes(note.tested());
    if (!note.has_release() || offered_ == 0) return Malformed("is out of place");
    --offered_;
    FinishOldestMove();
    return absl::OkStatus();
  }

  absl::Status Pair(const pb::RdmaHello& hello) {
    if (hello.rails().empty() || hello.rails_size() > kMostRails)
      return Malformed("has no rails, or too many");
    if (hello.provider() != endpoints()->provider())
      return Unavailable("the sender's libfabric takes the provider ", endpoints()->provider(),
                         ", and the receiver's takes ", Quoted(Clipped(hello.provider(), 64)),
                         ". Give both agents the same FI_PROVIDER.");
    std::vector<std::string> theirs;
    std::vector<std::string> ours;
    for (const pb::RdmaRail& rail : hello.rails()) theirs.push_back(rail.subnet());
    for (const std::unique_ptr<Rail>& rail : endpoints()->rails()) ours.push_back(rail->device().subnet);

    pb::RdmaNote note;
    pb::RdmaLanes& lanes = *note.mutable_lanes();
    lanes.set_test_bytes(reinterpret_cast<const char*>(endpoints()->test_page().get()), kTestBytes);
    absl::Status left_out;
    for (const RailPair pair : PairRails(theirs, ours))
      left_out.Update(AddLane(*endpoints()->rails()[pair.sender], pair.receiver, hello, lanes));
    if (lanes_.empty()) return left_out;
    Degrade(left_out);
    Tell(note);
    return absl::OkStatus();
  }

  absl::Status AddLane(Rail& rail, int receiver_rail, const pb::RdmaHello& hello, pb::RdmaLanes& out) {
    ASSIGN_OR_RETURN(std::shared_ptr<Rail::Peer> reader, rail.AddPeer(hello.rails(receiver_rail).address()));
    ASSIGN_OR_RETURN(const Region test, rail.Register(endpoints()->test_page(), kTestBytes));
    lanes_.push_back({&rail, std::move(reader)});
    pb::RdmaLanes::Lane& lane = *out.add_lanes();
    lane.set_receiver_rail(receiver_rail);
    DescribeRail(rail, *lane.mutable_sender_rail());
    DescribePlace(test, *lane.mutable_test());
    return absl::OkStatus();
  }

  absl::Status KeepLanes(const pb::RdmaTested& tested) {
    std::vector<Lane> kept;
    std::vector<Rail*> rails;
    uint32_t least = 0;
    for (const uint32_t index : tested.lanes()) {
      if (index < least || index >= lanes_.size()) return Malformed("names a lane that was not offered");
      least = index + 1;
      rails.push_back(kept.emplace_back(lanes_[index]).rail);
    }
    if (kept.empty()) return Malformed("names no lane");
    lanes_ = std::move(kept);
    BecomeReady(rails);
    return absl::OkStatus();
  }

  absl::StatusOr<Time> OnAdvance(Time) override {
    for (; ready() && offered_ < moves_.size(); ++offered_) RETURN_IF_ERROR(Offer(moves_[offered_].payload));
    return Time::max();
  }

  absl::Status Offer(const Payload& payload) {
    pb::RdmaNote note;
    note.mutable_offer()->set_bytes(payload.host_bytes);
    for (const Lane& lane : lanes_) {
      if (payload.host_bytes == 0) break;
      ASSIGN_OR_RETURN(const Region region, Register(*lane.rail, payload.host, payload.host_bytes));
      DescribePlace(region, *note.mutable_offer()->add_places());
    }
    Tell(note);
    return absl::OkStatus();
  }

  // A sender gets no completions, so it cannot tell when a receiver that has gone stops reading. Were the
  // buffer reused, that receiver could take the new bytes for the old. Were it unmapped, a provider that runs
  // on sockets could send whatever is mapped there next.
  void OnEnd(const absl::Status&) override {
    for (size_t i = 0; i < offered_; ++i) {
      for (const Lane& lane : lanes_) lane.rail->KeepUntilClosed(moves_[i].payload.host);
    }
    if (offered_ > 0) endpoints()->Retire(Clock::now() + patience_);
    lanes_.clear();
  }

  static void DescribePlace(const Region& region, pb::RdmaPlace& out) {
    out.set_address(region.address);
    out.set_key(region.key);
  }

  std::vector<Lane> lanes_;
  size_t offered_ = 0;  // How many of the moves.
};

}  // namespace

std::shared_ptr<LinkEnd> MakeSender(LinkEnd::Setup setup) {
  return std::make_shared<Sender>(std::move(setup));
}

}  // namespace weightsync::transport::rdma
