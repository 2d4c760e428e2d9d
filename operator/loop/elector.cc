#include "operator/loop/elector.h"

#include "common/log.h"
#include "common/status.h"

namespace weightsync {

using kube::Json;

Elector::Elector(kube::ApiClient& api, Options options)
    : api_(api),
      options_(std::move(options)),
      collection_("/apis/coordination.k8s.io/v1/namespaces/" + kube::Escaped(options_.name_space) +
                  "/leases"),
      // The proportions of Kubernetes' own 15, 10 and 2 seconds.
      renew_deadline_(Duration(options_.duration) * 10 / 15),
      retry_period_(Duration(options_.duration) * 2 / 15) {}

absl::Status Elector::Read(const Wait& wait) {
  const absl::StatusOr<std::string> body =
      api_.Call({.path = collection_ + "/" + kube::Escaped(options_.lease)}, wait);
  if (!body.ok() && !absl::IsNotFound(body.status())) return body.status();
  Json lease = body.ok() ? kube::Parsed(*body) : Json();
  if (body.ok() && !kube::At(lease, "metadata").is_object()) return Unavailable("the answer is not a Lease.");
  if (kube::At(lease, "spec") != kube::At(lease_, "spec")) changed_at_ = Clock::now();
  lease_ = std::move(lease);
  return absl::OkStatus();
}

// An update carries the resource version that was read, so only one of two rivals succeeds.
absl::Status Elector::Write(const Json& changes, const Wait& wait) {
  const bool exists = lease_.is_object();
  Json lease = exists ? lease_
                      : Json{{"apiVersion", "coordination.k8s.io/v1"},
                             {"kind", "Lease"},
                             {"metadata", {{"name", options_.lease}}}};
  lease["spec"].update(changes);
  lease["spec"]["renewTime"] = kube::MicroTime(absl::Now());
  const Time start = Clock::now();
  const absl::StatusOr<std::string> body = api_.Call(
      {exists ? "PUT" : "POST", exists ? collection_ + "/" + kube::Escaped(options_.lease) : collection_,
       kube::Dumped(lease)},
      wait);
  if (!body.ok()) return body.status();
  lease_ = kube::Parsed(*body);
  changed_at_ = renewed_at_ = start;
  return absl::OkStatus();
}

absl::StatusOr<std::optional<uint64_t>> Elector::TryAcquire(const Wait& wait) {
  RETURN_IF_ERROR(Read(wait));
  const Json& spec = kube::At(lease_, "spec");
  const std::chrono::seconds lasts(kube::NumberAt(spec, "leaseDurationSeconds"));
  if (!held() && !kube::TextAt(spec, "holderIdentity").empty() && Clock::now() < changed_at_ + lasts)
    return std::nullopt;

  // The count of transitions would start again with a new Lease, and agents remember terms for longer.
  absl::Time last = absl::UnixEpoch();
  absl::ParseTime(absl::RFC3339_full, kube::TextAt(spec, "acquireTime"), &last, nullptr);
  const absl::Time term = std::max(absl::Now(), last + absl::Seconds(1));
  const int64_t transitions = kube::NumberAt(spec, "leaseTransitions") + (held() || spec.is_null() ? 0 : 1);
  RETURN_IF_ERROR(Write({{"holderIdentity", options_.identity},
                         {"leaseDurationSeconds", options_.duration.count()},
                         {"acquireTime", kube::MicroTime(term)},
                         {"leaseTransitions", transitions}},
                        wait));
  return absl::ToUnixMicros(term);
}

std::optional<uint64_t> Elector::Acquire(Interrupt& stop) {
  while (stop.status().ok()) {
    const absl::StatusOr<std::optional<uint64_t>> term = TryAcquire({Clock::now() + renew_deadline_, stop});
    Note(term.status(), stop);
    if (term.ok() && *term) return *term;
    stop.Sleep(retry_period_);
  }
  return std::nullopt;
}

void Elector::Hold(Interrupt& stop) {
  bool in_doubt = false;
  while (stop.Sleep(std::min(retry_period_, renewed_at_ + renew_deadline_ - Clock::now()))) {
    const Wait wait{renewed_at_ + renew_deadline_, stop};
    if (Clock::now() >= wait.deadline)
      return Log(Level::kWarning, "leading no longer", {{"cause", "the Lease could not be renewed"}});
    absl::Status status = in_doubt ? Read(wait) : absl::OkStatus();
    if (!held())
      return Log(Level::kWarning, "leading no longer", {{"cause", "the Lease was taken or deleted"}});
    if (status.ok()) status = Write(Json::object(), wait);
    Note(status, stop);
    in_doubt = !status.ok();
  }
}

void Elector::Release() {
  Interrupt never;
  const Wait wait{Clock::now() + std::chrono::seconds(2), never};
  if (held() && Read(wait).ok() && held())
    Write({{"holderIdentity", ""}, {"leaseDurationSeconds", 1}}, wait).IgnoreError();
}

void Elector::Note(const absl::Status& status, const Interrupt& stop) {
  connected_ = status.ok() || absl::IsAborted(status);
  if (!connected_ && stop.status().ok())
    LogSparingly(Level::kWarning, "cannot use the Lease",
                 {{"lease", options_.lease}, {"cause", std::string(status.message())}});
}

}  // namespace weightsync
