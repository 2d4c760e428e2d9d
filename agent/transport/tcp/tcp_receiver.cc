#include "agent/transport/tcp/tcp_receiver.h"

#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "agent/transport/net/channel.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::transport {

// Enough to send a lost SYN once more.
constexpr std::chrono::milliseconds kLongestDial(2500);

std::vector<Reactor::Route> RoutesTo(const pb::TcpOffer& offer, const std::vector<Interface>& own) {
  std::vector<Reactor::Route> routes;
  for (const std::string& host : offer.hosts()) {
    std::vector<Interface> from = own;
    const bool near = std::ranges::any_of(own, [&](const Interface& each) { return each.Reaches(host); });
    std::erase_if(from, [&](const Interface& each) {
      return near ? !each.Reaches(host)
                  : absl::StrContains(each.address, ':') != absl::StrContains(host, ':');
    });
    const Interface chosen = from.empty() ? Interface() : from[routes.size() % from.size()];
    // A routed network may leave by any interface, and its source address is what steers it.
    routes.push_back({{host, static_cast<int>(offer.port())}, chosen.address, near ? chosen.name : ""});
  }
  return routes;
}

TcpReceiver::TcpReceiver(const TcpSettings& settings, const LinkOptions& options,
                         std::shared_ptr<LinkOwner> owner)
    : settings_(settings),
      session_{HostPort::Parse(HostPortOf(options.peer)).value_or(HostPort())},
      patience_(std::min<Duration>(options.patience, kLongestDial)),
      owner_(std::move(owner)) {
  join_.set_sync(options.sync->account.sync);
}

void TcpReceiver::Hear(std::string_view note) {
  pb::TcpOffer offer;
  absl::ReleasableMutexLock lock(&mutex_);
  if (owner_ == nullptr) return;
  if (!join_.key().empty() || !offer.ParseFromArray(note.data(), static_cast<int>(note.size())) ||
      offer.key().empty() || offer.hosts_size() > kMostTcpConnections) {
    lock.Release();
    return Fail(Unavailable("its offer of a TCP link is malformed."));
  }
  join_.set_key(offer.key());
  may_retreat_ = !offer.hosts().empty();
  may_retreat_ ? Dial(RoutesTo(offer, settings_.interfaces), Clock::now() + patience_)
               : Dial({session_}, Time::max());
}

void TcpReceiver::Dial(const std::vector<Reactor::Route>& routes, Time deadline) {
  // The same number on each route, so that equal links carry equal shares.
  const int64_t each = std::max<int64_t>(1, settings_.connections / std::ssize(routes));
  for (int64_t i = 0; i < each * std::ssize(routes); ++i) {
    const Reactor::Route& route = routes[i % routes.size()];
    const auto stripe = std::make_shared<Stripe>(Stripe{settings_.dial(route), route.to.host});
    stripes_.push_back(stripe);
    ++dialing_;
    stripe->connection->CloseAt(deadline, Unavailable("it did not answer within ", ToString(patience_), "."));
    SendMessage(*stripe->connection, join_);
    ReadMessage(
        stripe->connection, kMaxHelloBytes, stripe->welcome,
        [self = shared_from_this(), stripe](const absl::Status& read) { self->Welcomed(stripe, read); });
  }
}

void TcpReceiver::Welcomed(const std::shared_ptr<Stripe>& stripe, const absl::Status& read) {
  const absl::Status joined = stripe->welcome.has_refusal()
                                  ? Unavailable("it refuses: ", Clipped(stripe->welcome.refusal(), 300))
                                  : read;
  absl::ReleasableMutexLock lock(&mutex_);
  if (owner_ == nullptr) return;
  if (joined.ok()) {
    stripe->connection->CloseAt(Time::max(), absl::OkStatus());
    stripe->connection->Write(std::string(1, '\0'), {}, nullptr);
    stripe->welcome = {};
    ReadHeader(stripe);
  } else {
    stripe->connection->Close(joined);
    std::erase(stripes_, stripe);
    unreached_.Update(Prefixed("its address " + Clipped(stripe->route, kMaxName), joined));
  }
  if (--dialing_ > 0) return;
  if (stripes_.empty() && std::exchange(may_retreat_, false)) return Dial({session_}, Time::max());
  std::set<std::string> hosts;
  for (const std::shared_ptr<Stripe>& each : stripes_) hosts.insert(each->route);
  const std::string via =
      absl::StrCat(Counted(std::ssize(stripes_), "TCP connection"), " to ", absl::StrJoin(hosts, ", "));
  const absl::Status unreached = unreached_;
  const std::shared_ptr<LinkOwner> owner = owner_;
  lock.Release();
  if (hosts.empty()) return owner->Fail(unreached);
  if (!unreached.ok()) owner->Degrade(unreached);
  owner->Ready(via);
}

void TcpReceiver::ReadHeader(const std::shared_ptr<Stripe>& stripe) {
  stripe->connection->Read(std::as_writable_bytes(std::span(&stripe->slice, 1)),
                           [self = shared_from_this(), stripe](const absl::Status& read) {
                             read.ok() ? self->ReadBody(stripe) : self->Fail(read);
                           });
}

void TcpReceiver::ReadBody(const std::shared_ptr<Stripe>& stripe) {
  const Slice& slice = stripe->slice;
  absl::ReleasableMutexLock lock(&mutex_);
  if (owner_ == nullptr) return;
  if (slice.move >= posted_) return parked_.push_back(stripe);
  const auto move = moves_.find(slice.move);
  // So each byte of a payload is written once, and none outside it.
  if (move == moves_.end() || std::erase(move->second.unseen, slice) == 0) {
    lock.Release();
    return Fail(Unavailable("it sent a slice that belongs to no batch."));
  }
  const Bytes& buffer = move->second.payload.host;
  stripe->connection->Read({buffer.get() + slice.offset, slice.bytes},
                           [self = shared_from_this(), stripe, buffer](const absl::Status& read) {
                             if (!read.ok()) return self->Fail(read);
                             self->Filled(stripe->slice.move);
                             self->ReadHeader(stripe);
                           });
}

void TcpReceiver::Filled(uint64_t move) {
  absl::ReleasableMutexLock lock(&mutex_);
  const auto found = moves_.find(move);
  if (found == moves_.end() || --found->second.unread > 0) return;
  const Done done = std::move(found->second.done);
  moves_.erase(found);
  lock.Release();
  done();
}

void TcpReceiver::Move(Payload payload, Done done) {
  absl::ReleasableMutexLock lock(&mutex_);
  if (owner_ == nullptr) return;
  std::vector<Slice> slices(Slice::Count(payload.host_bytes));
  for (int64_t i = 0; i < std::ssize(slices); ++i) slices[i] = Slice::Of(posted_, payload.host_bytes, i);
  moves_.emplace(posted_++, Receiving{std::move(payload), std::move(done), slices, slices.size()});
  const std::vector<std::shared_ptr<Stripe>> parked = std::exchange(parked_, {});
  lock.Release();
  for (const std::shared_ptr<Stripe>& stripe : parked) ReadBody(stripe);
}

void TcpReceiver::Fail(const absl::Status& cause) {
  mutex_.Lock();
  const std::shared_ptr<LinkOwner> owner = owner_;
  mutex_.Unlock();
  if (owner != nullptr) owner->Fail(cause);
}

void TcpReceiver::Abort(const absl::Status& cause) {
  std::shared_ptr<LinkOwner> owner;
  decltype(moves_) dropped;
  absl::MutexLock lock(&mutex_);
  owner.swap(owner_);
  dropped.swap(moves_);
  parked_.clear();
  for (const std::shared_ptr<Stripe>& stripe : std::exchange(stripes_, {})) stripe->connection->Close(cause);
}

}  // namespace weightsync::transport
