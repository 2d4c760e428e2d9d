#pragma once

#include <atomic>
#include <string>
#include <thread>

#include "common/kube/api_client.h"
#include "common/kube/fields.h"

namespace weightsync {

// What a reflector keeps up to date, from one thread.
class Mirror {
 public:
  virtual ~Mirror() = default;

  // A list shows only when it ends, and then replaces everything. One that fails is begun again.
  virtual void BeginList() = 0;
  virtual void Listed(const kube::Json& object) = 0;
  virtual void EndList() = 0;
  virtual void Changed(const kube::Json& object, bool deleted) = 0;
};

// Lists a collection and then watches it, until `stop` is raised, whatever goes wrong.
class Reflector {
 public:
  Reflector(kube::ApiClient& api, const std::string& path, const std::string& field_selector, Mirror& mirror,
            Interrupt& stop);

  // Whether a whole list has been seen.
  bool synced() const { return synced_; }

 private:
  void Run();
  absl::Status List();
  absl::Status Watch();
  absl::Status Apply(std::string_view line);

  kube::ApiClient& api_;
  const std::string path_;
  const std::string query_;
  Mirror& mirror_;
  Interrupt& stop_;
  std::string resource_version_;  // Empty when a list is needed.
  std::atomic<bool> synced_ = false;
  std::jthread thread_;
};

}  // namespace weightsync
