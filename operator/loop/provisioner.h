#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>

#include "operator/loop/cache.h"
#include "operator/loop/reflector.h"
#include "operator/loop/work_queue.h"
#include "operator/reconcile/reconcile.h"

namespace weightsync {

// Keeps the socket's claim, and the volume behind it, bound in each client namespace. Thread-safe.
class Provisioner {
 public:
  struct Options {
    // On each node. With none, nothing is provided, and every claim counts as bound.
    std::string socket_dir;
    // Besides those that have kClientLabel.
    std::set<std::string> client_namespaces;
  };
  // Is told of a namespace whose ClaimState may have changed.
  using Listener = std::function<void(const std::string& name_space)>;

  // `stop` must be raised before it is destroyed.
  Provisioner(kube::ApiClient& api, Options options, Interrupt& stop, Listener listener);
  ~Provisioner() { queue_.Stop(); }

  ClaimState StateOf(const std::string& name_space) const;

 private:
  struct Namespace {
    static Namespace Read(const kube::Json& object);
    bool operator==(const Namespace&) const = default;

    Meta meta;
    bool labelled = false;
  };
  struct Claim {
    static Claim Read(const kube::Json& object);
    bool operator==(const Claim&) const = default;

    Meta meta;
    bool bound = false;
    // Made here, and not by the chart or by hand.
    bool provisioned = false;
  };

  bool synced() const;
  bool IsClient(const Namespace& name_space) const;
  absl::Status Handle(const std::string& name);
  absl::Status CreateClaim(const std::string& name_space);
  absl::Status BindVolume(const Meta& name_space, const Meta& claim);
  absl::Status Withdraw(const std::string& name_space);
  absl::Status Call(const kube::Request& request);

  kube::ApiClient& api_;
  const Options options_;
  Interrupt& stop_;
  const Listener listener_;
  WorkQueue queue_;
  Cache<Namespace> namespaces_;
  Cache<Claim> claims_;
  std::optional<Reflector> namespace_reflector_;
  std::optional<Reflector> claim_reflector_;
};

}  // namespace weightsync
