#pragma once

#include <prometheus/metric_family.h>

#include <array>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace weightsync {

inline constexpr auto kGauge = prometheus::MetricType::Gauge;
inline constexpr auto kCounter = prometheus::MetricType::Counter;
inline constexpr auto kHistogram = prometheus::MetricType::Histogram;

struct Metric {
  const char* name;
  prometheus::MetricType type;
  const char* help;
};

using Labels = std::vector<std::pair<std::string, std::string>>;

// How long something has taken, each time.
struct Durations {
  // In seconds. A tiny adapter takes the first, and a frozen peer the last.
  static constexpr std::array kBounds = {0.005, 0.01, 0.025, 0.05, 0.1,  0.25, 0.5,   1.0,
                                         2.5,   5.0,  10.0,  20.0, 40.0, 80.0, 160.0, 320.0};

  std::array<uint64_t, kBounds.size() + 1> counts{};
  double sum = 0;
};

// One answer to /metrics. It is built from live state, so a series ends with the thing it describes.
class Scrape {
 public:
  // It begins with the release.
  Scrape();

  // A series that is already there keeps its value.
  void Add(const Metric& metric, const Labels& labels, double value);
  void Add(const Metric& metric, const Labels& labels, const Durations& durations);
  std::string Text() const;

 private:
  struct Family {
    const Metric* metric;
    std::map<Labels, prometheus::ClientMetric> series;
  };
  void Add(const Metric& metric, const Labels& labels, prometheus::ClientMetric sample);

  std::map<std::string, Family> families_;
};

// Counters and histograms by metric and labels. Thread-safe.
class Counters {
 public:
  void Count(const Metric& metric, const Labels& labels, double amount = 1);
  // With no `seconds`, it only makes the series appear.
  void Observe(const Metric& metric, std::optional<double> seconds);
  // `common` goes in front of each series' own labels.
  void Collect(const Labels& common, Scrape& scrape) const;

 private:
  mutable absl::Mutex mutex_;
  std::map<std::pair<const Metric*, Labels>, double> values_ ABSL_GUARDED_BY(mutex_);
  std::map<const Metric*, Durations> histograms_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync
