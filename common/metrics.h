#pragma once

#include <prometheus/metric_family.h>

#include <map>
#include <string>
#include <utility>
#include <vector>

namespace weightsync {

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

}  // namespace weightsync
