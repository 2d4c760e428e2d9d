#include "tests/simulation/network_double.h"

#include "common/status.h"

namespace weightsync::simulation {

void NetworkDouble::BlockUntil(int from, int to, Time time) {
  Time& blocked = blocked_[{from, to}];
  blocked = std::max(blocked, time);
}

Time NetworkDouble::Arrival(int from, int to) const {
  const auto blocked = blocked_.find({from, to});
  const bool slow = Now() < weather_.delays && Dice().OneIn(8);
  return std::max(Now(), blocked == blocked_.end() ? Time() : blocked->second) +
         Dice().UpTo(slow ? 600ms : 3ms);
}

void NetworkDouble::Unplug(int node) {
  for (const std::weak_ptr<Line>& held : lines_) {
    const std::shared_ptr<Line> line = held.lock();
    if (line != nullptr && line->from() == node) line->End(Unavailable("the connection was closed."));
    if (line != nullptr && line->to() == node) line->Break(absl::CancelledError());
  }
}

void NetworkDouble::Reset(int first, int second, Duration lag) {
  const absl::Status reset = Unavailable("the connection was reset.");
  for (const std::weak_ptr<Line>& held : lines_) {
    const std::shared_ptr<Line> line = held.lock();
    if (line != nullptr && line->from() == first && line->to() == second) line->End(reset, lag);
    if (line != nullptr && line->from() == second && line->to() == first) line->Break(reset);
  }
}

void Line::End(absl::Status status, Duration lag) {
  if (end_ != Time::max()) return;
  end_ = NextArrival() + lag;
  status_ = std::move(status);
  changed_.Notify();
}

void Line::Break(absl::Status status) {
  if (ended()) return;
  end_ = Now();
  status_ = std::move(status);
  changed_.Notify();
}

}  // namespace weightsync::simulation
