#include "operator/loop/recorder.h"

#include "absl/strings/str_cat.h"
#include "common/log.h"
#include "common/random_id.h"
#include "common/text.h"

namespace weightsync {
namespace {

constexpr int kBurst = 10;
constexpr std::chrono::minutes kRefill(5);
constexpr std::chrono::seconds kEventTimeout(10);
constexpr size_t kMaxNote = 1024;

}  // namespace

Recorder::Recorder(kube::ApiClient& api, std::string instance, Interrupt& stop)
    : instance_(std::move(instance)), thread_([this, &api, &stop] {
        while (const std::optional<kube::Request> request = requests_.Pop()) {
          const absl::Status status = api.Call(*request, {Clock::now() + kEventTimeout, stop}).status();
          if (!stop.status().ok()) return;
          if (!status.ok())
            LogSparingly(Level::kWarning, "cannot record an Event",
                         {{"cause", std::string(status.message())}});
        }
      }) {}

bool Recorder::Allowed(const std::string& key, const std::string& reason) {
  absl::MutexLock lock(&mutex_);
  const Time now = Clock::now();
  Time& refilled = refilled_at_[key].try_emplace(reason, now).first->second;
  const Time next = std::max(refilled, now) + kRefill;
  if (next > now + kBurst * kRefill) return false;
  refilled = next;
  return true;
}

void Recorder::Forget(const std::string& key) {
  absl::MutexLock lock(&mutex_);
  refilled_at_.erase(key);
}

void Recorder::Record(const Meta& resource, const Event& event) {
  // A fault that flaps must not use up what another would need.
  if (!Allowed(resource.key(), event.reason)) return;
  const kube::Json body = {{"apiVersion", "events.k8s.io/v1"},
                           {"kind", "Event"},
                           {"metadata", {{"name", absl::StrCat(resource.uid, ".", absl::Hex(RandomId()))}}},
                           {"regarding",
                            {{"apiVersion", kApiVersion},
                             {"kind", kKind},
                             {"namespace", resource.name_space},
                             {"name", resource.name},
                             {"uid", resource.uid}}},
                           {"eventTime", kube::MicroTime(absl::Now())},
                           {"type", event.warning ? "Warning" : "Normal"},
                           {"reason", event.reason},
                           {"note", Clipped(event.note, kMaxNote)},
                           {"action", "Reconcile"},
                           {"reportingController", "weightsync.io/operator"},
                           {"reportingInstance", Clipped(instance_, 128)}};
  requests_.Push({"POST",
                  "/apis/events.k8s.io/v1/namespaces/" + kube::Escaped(resource.name_space) + "/events",
                  kube::Dumped(body)});
}

}  // namespace weightsync
