#include "common/metrics.h"

#include <prometheus/text_serializer.h>

namespace weightsync {

void Scrape::Add(const Metric& metric, const Labels& labels, double value) {
  Family& family = families_[metric.name];
  family.metric = &metric;
  family.series.emplace(labels, value);
}

std::string Scrape::Text() const {
  std::vector<prometheus::MetricFamily> collected;
  for (const auto& [name, family] : families_) {
    prometheus::MetricFamily& out = collected.emplace_back();
    out.name = name;
    out.help = family.metric->help;
    out.type = family.metric->type;
    for (const auto& [labels, value] : family.series) {
      prometheus::ClientMetric& sample = out.metric.emplace_back();
      for (const auto& [label, text] : labels) sample.label.push_back({label, text});
      sample.counter.value = sample.gauge.value = value;
    }
  }
  return prometheus::TextSerializer().Serialize(collected);
}

void Counters::Count(const Metric& metric, const Labels& labels, double amount) {
  absl::MutexLock lock(&mutex_);
  values_[{&metric, labels}] += amount;
}

void Counters::Collect(const Labels& common, Scrape& scrape) const {
  absl::MutexLock lock(&mutex_);
  for (const auto& [key, value] : values_) {
    Labels labels = common;
    labels.insert(labels.end(), key.second.begin(), key.second.end());
    scrape.Add(*key.first, labels, value);
  }
}

}  // namespace weightsync
