#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "tests/simulation/scheduler.h"

namespace weightsync::simulation {

class Line;

// Carries messages between numbered nodes. As with TCP, a partition holds them back and loses none, and only
// a connection that breaks loses any.
class NetworkDouble {
 public:
  // Until these times, some messages are slow, come again, or have a frame damaged.
  struct Weather {
    Time delays;
    Time duplicates;
    Time damage;
  };

  Weather& weather() { return weather_; }
  // In one direction.
  void BlockUntil(int from, int to, Time time);
  // What was sent meanwhile still comes late, and so do later messages of the same connection.
  void Unblock(int from, int to) { blocked_.erase({from, to}); }
  // Of a message that is sent now.
  Time Arrival(int from, int to) const;

  template <typename Stream>
  std::shared_ptr<Stream> Open(int from, int to) {
    auto stream = std::make_shared<Stream>(*this, from, to);
    std::erase_if(lines_, [](const auto& line) { return line.expired(); });
    lines_.push_back(stream);
    return stream;
  }
  // The process on the node is gone. What it had sent still arrives.
  void Unplug(int node);
  // Breaks the connections between two nodes. The first knows at once, and the second after `lag`.
  void Reset(int first, int second, Duration lag);

 private:
  Weather weather_;
  std::map<std::pair<int, int>, Time> blocked_;
  std::vector<std::weak_ptr<Line>> lines_;
};

// One direction of a connection.
class Line {
 public:
  Line(NetworkDouble& network, int from, int to) : network_(network), from_(from), to_(to) {}

  int from() const { return from_; }
  int to() const { return to_; }
  // As the receiver sees it.
  bool ended() const { return Now() >= end_; }
  const absl::Status& status() const { return status_; }

  // Nothing more is sent. The receiver learns that after the last message, and `lag` later.
  void End(absl::Status status, Duration lag = {});
  // The receiver gets nothing more.
  void Break(absl::Status status);

 protected:
  // In order.
  Time NextArrival() { return last_ = std::max(last_, network_.Arrival(from_, to_)); }

  NetworkDouble& network_;
  Time end_ = Time::max();
  Signal changed_;

 private:
  const int from_;
  const int to_;
  Time last_;
  absl::Status status_;
};

template <typename Message>
class StreamDouble : public Line {
 public:
  using Line::Line;

  void Send(Message message) {
    if (end_ != Time::max()) return;
    flying_.emplace_back(NextArrival(), std::move(message));
    if (flying_.size() == 1) changed_.Notify();
  }

  // Nothing at the deadline, or once it has ended.
  std::optional<Message> Receive(Time deadline = Time::max()) {
    const auto due = [&] { return std::min(flying_.empty() ? Time::max() : flying_.front().first, end_); };
    while (Now() < std::min(due(), deadline)) changed_.Wait(std::min(due(), deadline));
    if (flying_.empty() || flying_.front().first > std::min(Now(), end_)) return std::nullopt;
    Message message = std::move(flying_.front().second);
    flying_.pop_front();
    return message;
  }

 private:
  std::deque<std::pair<Time, Message>> flying_;
};

}  // namespace weightsync::simulation
