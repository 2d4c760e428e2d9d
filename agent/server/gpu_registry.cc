#include "agent/server/gpu_registry.h"

#include <cstdlib>
#include <fstream>
#include <optional>

#include "absl/strings/match.h"
#include "agent/gpu/nccl_network.h"
#include "agent/node/stats.h"
#include "agent/server/self_test.h"
#include "common/log.h"
#include "common/text.h"
#include "common/thread.h"
#include "nlohmann/json.hpp"

namespace weightsync::server {
namespace {

// Long enough for a job's ranks to share one failed self-test.
constexpr std::chrono::seconds kFailureLasts(10);
constexpr int kMostOpenings = 16;

bool IsGpuUuid(const std::string& text) {
  return text.size() == 40 && absl::StartsWith(text, "GPU-") &&
         text.find_first_not_of("0123456789abcdef-", 4) == std::string::npos;
}

std::shared_ptr<const gpu::Gpus::Opening> Opened(absl::StatusOr<std::shared_ptr<Gpu>> result) {
  std::promise<absl::StatusOr<std::shared_ptr<Gpu>>> promise;
  promise.set_value(std::move(result));
  return std::make_shared<const gpu::Gpus::Opening>(promise.get_future());
}

// Recorded failures count too, or a check that hangs would cost every agent its whole time limit.
std::optional<SelfTestResults> RecordedResults(const std::string& path, const std::string& uuid) {
  if (path.empty()) return std::nullopt;
  try {
    const nlohmann::json findings = nlohmann::json::parse(std::ifstream(path));
    for (const nlohmann::json& gpu : findings.at("gpus")) {
      if (gpu.at("uuid") != uuid) continue;
      SelfTestResults results;
      for (const char* check : kGpuChecks) {
        const auto result = gpu.at("checks").at(check).get<std::string>();
        results[check] = result == "ok" ? absl::OkStatus() : Unavailable(result);
      }
      results.nccl_network = gpu.value("ncclNetwork", "");
      if (gpu.contains("ncclWarning")) results.nccl_speed = Unavailable(gpu.value("ncclWarning", ""));
      return results;
    }
  } catch (const std::exception& error) {
    Log(Level::kWarning, "cannot read the self-test's results", {{"file", path}, {"cause", error.what()}});
  }
  return std::nullopt;
}

}  // namespace

void PrepareGpuEnvironment() {
  // NOLINTBEGIN(concurrency-mt-unsafe)
  unsetenv("NCCL_COMM_BLOCKING");                 // It would override our non-blocking communicators.
  setenv("NCCL_RAS_ENABLE", "0", /*replace=*/0);  // RAS listens on a port that the ranks' own NCCL wants.
  // Streams that share a hardware queue wait for one another, and a receive can wait for long.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/1);
  // NOLINTEND(concurrency-mt-unsafe)
}

struct GpuRegistry::State {
  struct Entry {
    std::weak_ptr<Gpu> gpu;
    std::shared_ptr<const Opening> underway;
    std::optional<gpu::GpuSupport> passed;  // Set if it passed every check, and need not be tested again.
    absl::Status failure;
    Time failed_at;
  };

  absl::StatusOr<std::shared_ptr<Gpu>> TestAndOpen(const std::string& uuid,
                                                   std::optional<gpu::GpuSupport>& passed) const {
    if (passed) return Gpu::Open(uuid, options.limits, *passed);
    const std::optional<SelfTestResults> recorded = RecordedResults(options.self_test_results, uuid);
    SelfTestResults results = recorded ? *recorded : RunSelfTest(uuid, options.self_test_timeout);
    const auto verdict = [&](const char* check) {
      const absl::Status& status = results[check];
      return status.ok()
                 ? status
                 : Prefixed(absl::StrCat("the agent's ", check, " check of ", uuid, " failed"), status);
    };
    RETURN_IF_ERROR(verdict("context"));
    RETURN_IF_ERROR(verdict("kernels"));
    const gpu::GpuSupport support{verdict("windows"), verdict("nccl"), results.nccl_network,
                                  results.nccl_speed};
    passed = support;
    for (const auto& [check, status] : results.checks) {
      if (status.ok()) continue;
      Log(Level::kWarning, "a GPU failed a check",
          {{"cause", std::string(verdict(check.c_str()).message())}});
      passed.reset();
    }
    return Gpu::Open(uuid, options.limits, support);
  }

  std::vector<std::shared_ptr<Gpu>> All() const {
    std::vector<std::shared_ptr<Gpu>> all;
    absl::MutexLock lock(&mutex);
    for (const auto& [uuid, entry] : entries) {
      if (std::shared_ptr<Gpu> gpu = entry.gpu.lock()) all.push_back(std::move(gpu));
    }
    return all;
  }

  Options options;
  mutable absl::Mutex mutex;
  std::map<std::string, Entry> entries ABSL_GUARDED_BY(mutex);
  int openings ABSL_GUARDED_BY(mutex) = 0;
};

GpuRegistry::GpuRegistry(const Options& options) : state_(std::make_shared<State>()) {
  state_->options = options;
}

// Links close on threads of their own, which should not be inside the driver while the process exits.
GpuRegistry::~GpuRegistry() {
  const Time deadline = Clock::now() + std::chrono::seconds(3);
  while (!state_->All().empty() && Clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
}

std::shared_ptr<const gpu::Gpus::Opening> GpuRegistry::Open(const std::string& uuid) {
  if (!state_->options.enabled) return Opened(Unavailable("the agent runs with --gpu off."));
  if (!IsGpuUuid(uuid)) return Opened(Unavailable(Quoted(uuid), " is not a GPU's UUID."));
  absl::MutexLock lock(&state_->mutex);
  std::erase_if(state_->entries, [](const auto& named) {
    return !named.second.failure.ok() && Clock::now() > named.second.failed_at + kFailureLasts;
  });
  if (const auto found = state_->entries.find(uuid); found != state_->entries.end()) {
    const State::Entry& entry = found->second;
    if (std::shared_ptr<Gpu> gpu = entry.gpu.lock()) return Opened(std::move(gpu));
    if (entry.underway != nullptr) return entry.underway;
    if (!entry.failure.ok()) return Opened(entry.failure);
  }
  if (state_->openings == kMostOpenings)
    return Opened(Unavailable("the agent is opening ", kMostOpenings, " other GPUs."));
  State::Entry& entry = state_->entries[uuid];
  std::promise<absl::StatusOr<std::shared_ptr<Gpu>>> promise;
  const auto opening = std::make_shared<const Opening>(promise.get_future());
  auto open = [state = state_, uuid, passed = entry.passed, promise = std::move(promise)]() mutable {
    const absl::StatusOr<std::shared_ptr<Gpu>> gpu = state->TestAndOpen(uuid, passed);
    if (gpu.ok()) {
      Log(Level::kInfo, "opened a GPU",
          {{"gpu", uuid},
           {"model", (*gpu)->device().info().name},
           {"nccl", gpu::NetworkInWords((*gpu)->support().nccl_network)}});
    }
    absl::MutexLock done(&state->mutex);
    --state->openings;
    state->entries[uuid] = {gpu.value_or(nullptr), nullptr, passed, gpu.status(), Clock::now()};
    promise.set_value(gpu);
  };
  absl::StatusOr<std::jthread> thread = StartThread("opening a GPU", std::move(open));
  if (!thread.ok()) {
    if (!entry.passed) state_->entries.erase(uuid);  // Clients could otherwise fill the map with UUIDs.
    return Opened(thread.status());
  }
  thread->detach();
  ++state_->openings;
  return entry.underway = opening;
}

void GpuRegistry::Collect(Scrape& scrape) const {
  for (const std::shared_ptr<Gpu>& gpu : state_->All()) {
    const Device& device = gpu->device();
    const Labels labels = {{"gpu", gpu->uuid()}};
    for (device::DeviceTag tag : device::kDeviceTags) {
      scrape.Add(node::metric::kDeviceMemory, {{"gpu", gpu->uuid()}, {"tag", ToString(tag)}},
                 static_cast<double>(device.Held(tag)));
    }
    scrape.Add(node::metric::kDeviceMemoryLimit, labels, static_cast<double>(device.limit()));
    scrape.Add(node::metric::kPinnedMemory, labels, static_cast<double>(device.pinned()));
    scrape.Add(node::metric::kNcclLinks, labels, gpu->links());
  }
}

}  // namespace weightsync::server
