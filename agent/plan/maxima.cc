#include "agent/plan/maxima.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "common/status.h"

namespace weightsync::plan {
namespace {

struct Run {
  uint64_t start;
  uint64_t end;
  char* values;  // In a rank's answer.
};

// The runs rise by their starts, and each reaches into those before it.
void Merge(std::span<const Run> runs, uint64_t end, std::vector<uint32_t>& largest) {
  const uint64_t start = runs.front().start;
  largest.assign(end - start, 0);
  for (const Run& run : runs) {
    for (uint64_t at = run.start; at < run.end; ++at) {
      uint32_t value = 0;
      std::memcpy(&value, run.values + (at - run.start) * sizeof(value), sizeof(value));
      largest[at - start] = std::max(largest[at - start], value);
    }
  }
  for (const Run& run : runs)
    std::memcpy(run.values, &largest[run.start - start], (run.end - run.start) * sizeof(uint32_t));
}

}  // namespace

absl::StatusOr<std::vector<pb::Maxima>> ExchangeMaxima(const std::vector<const pb::Maxima*>& given) {
  std::vector<pb::Maxima> answers(given.size());
  absl::flat_hash_map<uint64_t, std::vector<Run>> by_key;
  for (size_t rank = 0; rank < given.size(); ++rank) {
    pb::Maxima& answer = answers[rank] = *given[rank];
    uint64_t bytes = 0;
    for (const uint32_t count : answer.counts()) bytes += count * sizeof(uint32_t);
    if (answer.keys_size() != answer.counts_size() || answer.starts_size() != answer.counts_size() ||
        bytes != answer.values().size())
      return Unavailable("trainer rank ", rank, " gave malformed maxima of its blocks.");
    char* values = answer.mutable_values()->data();
    for (int i = 0; i < answer.keys_size(); ++i) {
      const uint64_t start = answer.starts(i);
      if (answer.counts(i) > 0) by_key[answer.keys(i)].push_back({start, start + answer.counts(i), values});
      values += answer.counts(i) * sizeof(uint32_t);
    }
  }
  std::vector<uint32_t> largest;
  for (auto& [key, runs] : by_key) {
    std::ranges::sort(runs, {}, &Run::start);
    for (auto first = runs.begin(), last = first; first != runs.end(); first = last) {
      uint64_t end = first->end;
      for (; last != runs.end() && last->start < end; ++last) end = std::max(end, last->end);
      Merge({first, last}, end, largest);
    }
  }
  return answers;
}

}  // namespace weightsync::plan
