#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "common/kube/api_client.h"
#include "common/kube/fields.h"

namespace weightsync {

// Leader election on a Lease, compatible with client-go's. Used from one thread.
class Elector {
 public:
  struct Options {
    std::string name_space;
    std::string lease;
    std::string identity;
    std::chrono::seconds duration;
  };

  Elector(kube::ApiClient& api, Options options);

  // Waits until this process leads, and gives its term: about the time in microseconds, and at least a
  // million above the last term's. Nothing if `stop` was raised.
  std::optional<uint64_t> Acquire(Interrupt& stop);
  // Renews the lease until `stop` is raised, or until another could soon take it.
  void Hold(Interrupt& stop);
  // Lets a standby take over at once. Nothing of the term may still be running.
  void Release();

  // Whether it could read or write the Lease when it last tried. From any thread.
  bool connected() const { return connected_; }

 private:
  // Reads the Lease into `lease_`, which is null if there is none.
  absl::Status Read(const Wait& wait);
  absl::Status Write(const kube::Json& changes, const Wait& wait);
  absl::StatusOr<std::optional<uint64_t>> TryAcquire(const Wait& wait);
  bool held() const { return kube::TextAt(lease_, "spec", "holderIdentity") == options_.identity; }
  void Note(const absl::Status& status, const Interrupt& stop);

  kube::ApiClient& api_;
  const Options options_;
  const std::string collection_;
  const Duration renew_deadline_;
  const Duration retry_period_;
  kube::Json lease_;
  // Expiry is timed on this clock, as the holder's may be anything.
  Time changed_at_;
  Time renewed_at_;
  std::atomic<bool> connected_ = false;
};

}  // namespace weightsync
