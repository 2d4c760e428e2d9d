#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/clock.h"
#include "window.pb.h"

namespace weightsync::window {

inline pb::Span SpanOf(const std::string& track, const char* name, Time begin, Time end, int64_t bytes = 0) {
  pb::Span span;
  span.set_track(track);
  span.set_name(name);
  span.set_begin_nanos(std::chrono::nanoseconds(begin.time_since_epoch()).count());
  span.set_end_nanos(std::chrono::nanoseconds(end.time_since_epoch()).count());
  span.set_bytes(bytes);
  return span;
}

// What a rank and the agent did with each slot during one call. Not thread-safe.
class Timeline {
 public:
  // The rank has just answered what it was sent at `sent`. It does one thing at a time, in order.
  void NoteRank(const char* name, Time sent, int64_t bytes) {
    const Time now = Clock::now();
    Add(SpanOf("rank", name, std::max(sent, std::exchange(rank_free_, now)), now, bytes));
  }
  void NoteWork(int slot, const char* name, Time begin, int64_t bytes) {
    Add(SpanOf(absl::StrCat("agent, slot ", slot), name, begin, Clock::now(), bytes));
  }

  void MoveTo(pb::Report& report) {
    for (pb::Span& span : spans_) *report.add_spans() = std::move(span);
  }

 private:
  // Enough to publish 256 GiB from one rank. Later ones are left out.
  static constexpr size_t kMostSpans = 1 << 18;

  void Add(pb::Span span) {
    if (spans_.size() < kMostSpans) spans_.push_back(std::move(span));
  }

  Time rank_free_;
  std::vector<pb::Span> spans_;
};

}  // namespace weightsync::window
