#include "agent/transport/rdma/link_end.h"

#include <set>

namespace weightsync::transport::rdma {

std::shared_ptr<LinkOwner> LinkEnd::Disown() {
  absl::MutexLock lock(&mutex_);
  return std::move(owner_);
}

void LinkEnd::AwaitCall() {
  absl::MutexLock lock(&mutex_);
  Await(mutex_, [this, self = std::this_thread::get_id()]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return caller_ == std::thread::id() || caller_ == self;
  });
}

void LinkEnd::CallOwner(std::function<void(LinkOwner&)> call, bool last) {
  mailbox_->Post([self = shared_from_this(), call = std::move(call), last] {
    self->mutex_.Lock();
    std::shared_ptr<LinkOwner> owner = last ? std::move(self->owner_) : self->owner_;
    self->caller_ = std::this_thread::get_id();
    self->mutex_.Unlock();
    if (owner != nullptr) call(*owner);
    owner = nullptr;
    absl::MutexLock lock(&self->mutex_);
    self->caller_ = {};
  });
}

void LinkEnd::Begin(Endpoints& endpoints) {
  endpoints_ = &endpoints;
  EndOnError(OnBegin());
}

void LinkEnd::Hear(const std::string& note) {
  if (endpoints_ == nullptr) return;
  pb::RdmaNote parsed;
  EndOnError(parsed.ParseFromString(note) ? OnNote(parsed) : Malformed("cannot be parsed"));
}

void LinkEnd::Add(Move& move) {
  if (endpoints_ == nullptr) return;
  const Payload& payload = moves_.emplace_back(std::exchange(move, {})).payload;
  if (!payload.ranges.empty() || payload.host_bytes < 0) End(Unavailable("RDMA moves only host memory."));
}

Time LinkEnd::Advance(Time now) {
  if (endpoints_ == nullptr) return Time::max();
  const absl::StatusOr<Time> next = OnAdvance(now);
  EndOnError(next.status());
  return next.value_or(Time::max());
}

void LinkEnd::End(const absl::Status& cause) {
  if (endpoints_ != nullptr) OnEnd(cause);
  endpoints_ = nullptr;
  for (Move& move : moves_) move.payload = {};
  CallOwner([cause, unfinished = std::exchange(moves_, {})](LinkOwner& owner) { owner.Fail(cause); },
            /*last=*/true);
}

absl::Status LinkEnd::Malformed(absl::string_view what) {
  return Unavailable("the peer sent an RDMA note that ", what, ".");
}

void LinkEnd::DescribeRail(const Rail& rail, pb::RdmaRail& out) {
  out.set_device(rail.device().name);
  out.set_address(rail.address());
  out.set_subnet(rail.device().subnet);
}

absl::StatusOr<Region> LinkEnd::Register(Rail& rail, const Bytes& buffer, int64_t bytes) {
  absl::StatusOr<Region> region = rail.Register(buffer, bytes);
  if (!region.ok()) endpoints_->Retire(Clock::now() + patience_);
  return region;
}

void LinkEnd::Tell(const pb::RdmaNote& note) {
  CallOwner([bytes = note.SerializeAsString()](LinkOwner& owner) { owner.Tell(bytes); });
}

void LinkEnd::Degrade(const absl::Status& cause) {
  if (cause.ok()) return;
  CallOwner([cause = Prefixed("RDMA leaves out a rail", cause)](LinkOwner& owner) { owner.Degrade(cause); });
}

void LinkEnd::BecomeReady(const std::vector<Rail*>& rails) {
  std::set<std::string> names;
  for (const Rail* rail : rails) names.insert(rail->device().name);
  ready_ = true;
  Degrade(endpoints_->left_out());
  // A spec that names RDMA gets what libfabric gives, but is not left to think that this is a fabric.
  if (const absl::Status real = CheckSuitsAuto(endpoints_->provider()); !real.ok())
    CallOwner(
        [note = absl::PermissionDeniedError(real.message())](LinkOwner& owner) { owner.Degrade(note); });
  CallOwner([via = Describe(endpoints_->provider(), {names.begin(), names.end()})](LinkOwner& owner) {
    owner.Ready(via);
  });
}

void LinkEnd::FinishOldestMove() {
  Link::Done done = std::exchange(moves_.front().done, nullptr);
  // The buffer is free first, so that `done` can use it for the next move.
  moves_.pop_front();
  CallOwner([done = std::move(done)](LinkOwner&) { done(); });
}

}  // namespace weightsync::transport::rdma
