#include "agent/coordinator/departures.h"

#include <algorithm>

namespace weightsync::coordinator {

constexpr std::chrono::minutes kRememberFor(30);
constexpr size_t kMostDepartures = 64;

void Departures::Note(const Key& key, bool lost, const std::string& cause) {
  const auto known = std::ranges::find(entries_, key, &Entry::key);
  if (known == entries_.end()) {
    entries_.push_back({key, lost, cause});
  } else if (!known->lost) {
    *known = {key, lost, cause};
  }
  if (entries_.size() > kMostDepartures) entries_.pop_front();
}

void Departures::Forget(const Key& key, bool first) {
  auto found = std::ranges::find(entries_, key, &Entry::key);
  const auto lost_by_group = [&](const Entry& entry) { return entry.lost && entry.key.first == key.first; };
  if (found == entries_.end() && first) found = std::ranges::find_if(entries_, lost_by_group);
  if (found != entries_.end()) entries_.erase(found);
}

void Departures::Advance(Time now) {
  for (Entry& entry : entries_) entry.at = entry.at.value_or(now);
  std::erase_if(entries_, [&](const Entry& entry) { return entry.at <= now - kRememberFor; });
}

}  // namespace weightsync::coordinator
