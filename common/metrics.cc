#include "common/metrics.h"

#include <prometheus/text_serializer.h>

#include <algorithm>
#include <cmath>

#include "common/protocol.h"

namespace weightsync {
namespace {

constexpr Metric kBuildInfo{"weightsync_build_info", kGauge, "Always 1. The label has the release."};

}  // namespace

Scrape::Scrape() { Add(kBuildInfo, {{"version", kRelease}}, 1); }

void Scrape::Add(const Metric& metric, const Labels& labels, prometheus::ClientMetric sample) {
  for (const auto& [label, text] : labels) sample.label.push_back({label, text});
  Family& family = families_[metric.name];
  family.metric = &metric;
  family.series.emplace(labels, std::move(sample));
}

void Scrape::Add(const Metric& metric, const Labels& labels, double value) {
  prometheus::ClientMetric sample;
  sample.counter.value = sample.gauge.value = value;
  Add(metric, labels, std::move(sample));
}

void Scrape::Add(const Metric& metric, const Labels& labels, const Durations& durations) {
  prometheus::ClientMetric sample;
  prometheus::ClientMetric::Histogram& histogram = sample.histogram;
  histogram.sample_sum = durations.sum;
  for (size_t i = 0; i < durations.counts.size(); ++i) {
    histogram.sample_count += durations.counts[i];
    histogram.bucket.push_back(
        {histogram.sample_count, i < Durations::kBounds.size() ? Durations::kBounds[i] : HUGE_VAL});
  }
  Add(metric, labels, std::move(sample));
}

std::string Scrape::Text() const {
  std::vector<prometheus::MetricFamily> collected;
  for (const auto& [name, family] : families_) {
    prometheus::MetricFamily& out = collected.emplace_back();
    out.name = name;
    out.help = family.metric->help;
    out.type = family.metric->type;
    for (const auto& [labels, sample] : family.series) out.metric.push_back(sample);
  }
  return prometheus::TextSerializer().Serialize(collected);
}

void Counters::Count(const Metric& metric, const Labels& labels, double amount) {
  absl::MutexLock lock(&mutex_);
  values_[{&metric, labels}] += amount;
}

void Counters::Observe(const Metric& metric, std::optional<double> seconds) {
  absl::MutexLock lock(&mutex_);
  Durations& durations = histograms_[&metric];
  if (!seconds) return;
  ++durations.counts[std::ranges::lower_bound(Durations::kBounds, *seconds) - Durations::kBounds.begin()];
  durations.sum += *seconds;
}

void Counters::Collect(const Labels& common, Scrape& scrape) const {
  absl::MutexLock lock(&mutex_);
  for (const auto& [metric, durations] : histograms_) scrape.Add(*metric, common, durations);
  for (const auto& [key, value] : values_) {
    Labels labels = common;
    labels.insert(labels.end(), key.second.begin(), key.second.end());
    scrape.Add(*key.first, labels, value);
  }
}

}  // namespace weightsync
