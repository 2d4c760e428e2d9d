#pragma once

#include <prometheus/metric_family.h>

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace weightsync {

inline constexpr auto kGauge = prometheus::MetricType::Gauge;
inline constexpr auto kCounter = prometheus::MetricType::Counter;

struct Metric {
  const char* name;
  prometheus::MetricType type;
  const char* help;
};

using Labels = std::vector<std::pair<std::string, std::string>>;

// One answer to /metrics. It is built from live state, so a series ends with the thing it describes.
class Scrape {
 public:
  // A series that is already there keeps its value.
  void Add(const Metric& metric, const Labels& labels, double value);
  std::string Text() const;

 private:
  struct Family {
    const Metric* metric;
    std::map<Labels, double> series;
  };
  std::map<std::string, Family> families_;
};

// Counters by metric and labels. Thread-safe.
class Counters {
 public:
  void Count(const Metric& metric, const Labels& labels, double amount = 1);
  // `common` goes in front of each series' own labels.
  void Collect(const Labels& common, Scrape& scrape) const;

 private:
  mutable absl::Mutex mutex_;
  std::map<std::pair<const Metric*, Labels>, double> values_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync
