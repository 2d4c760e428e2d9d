#pragma once

#include <set>
#include <string>
#include <vector>

#include "common/interrupt.h"
#include "common/spec.h"
#include "peer.pb.h"

namespace weightsync::coordinator {

// What a peer or a client says of a failure is cut to this length.
inline constexpr size_t kMaxCause = 1024;

// Divides a call's time among its stages.
struct Stopwatch {
  // The time since the last lap went to `stage`.
  void Lap(const char* stage) {
    const Time now = Clock::now();
    laps.emplace_back(stage, std::exchange(last, now), now);
  }

  Time last = Clock::now();
  std::vector<std::tuple<const char*, Time, Time>> laps;  // Each with its beginning and its end.
};

// One call of a rank, as the coordinator directs it, and its report so far. Used from the rank's thread.
class RankCall {
 public:
  explicit RankCall(std::shared_ptr<const Spec> spec) : spec_(std::move(spec)) {}
  virtual ~RankCall() = default;

  const Spec& spec() const { return *spec_; }
  // One timeout from now, or until the call fails.
  virtual Wait NewWait() = 0;
  virtual absl::StatusOr<pb::Directive> NextDirective() = 0;
  virtual void SendDone(pb::Done done) = 0;
  // Tells the coordinator that an engine's memory is about to be scrambled, overwritten or given up.
  // `secured` is the version that an offloaded rank's host copy has.
  virtual absl::Status Withdraw(pb::Call::Kind kind, uint64_t secured) = 0;
  // What an engine holds from now on, or zero, and whether it holds that whole.
  virtual void SetVersion(uint64_t version, bool ready) = 0;

  // Adds a sentence to the report's reason, unless it is empty, and counts the fallback once for this call.
  void Explain(pb::Reason::Code code, const std::string& detail = "") {
    absl::StrAppend(&reason, reason.empty() || detail.empty() ? "" : " ", detail);
    if (code != pb::Reason::NOTE) fallbacks.insert(code);
  }

  std::string reason;
  std::set<pb::Reason::Code> fallbacks;
  Stopwatch stopwatch;
  std::vector<Duration> pauses;  // Of an engine.
  int64_t compared = 0;          // The elements of a delta publish.

 private:
  const std::shared_ptr<const Spec> spec_;
};

}  // namespace weightsync::coordinator

namespace weightsync {
using coordinator::RankCall;
}  // namespace weightsync
