#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "agent/node/node.h"
#include "common/descriptor.h"
#include "control.pb.h"

namespace weightsync::server {

// All that an agent keeps across a restart: its last configuration, and how high each sync's versions
// have gone. docs/formats.md gives the file. Thread-safe.
class SavedState final : public node::VersionRecord {
 public:
  // With an empty `folder`, nothing is read or written. Otherwise it locks the folder.
  static absl::StatusOr<std::unique_ptr<SavedState>> Open(const std::filesystem::path& folder);

  pb::Configuration configuration() const {
    absl::MutexLock lock(&mutex_);
    return configuration_;
  }
  // `configuration` takes effect even if the file cannot be written.
  absl::Status Save(const pb::Configuration& configuration);

  uint64_t Highest(const std::string& sync) const override;
  void Note(const std::string& sync, uint64_t version) override;
  std::string Unsaved() const override {
    absl::MutexLock lock(&mutex_);
    return std::string(written_.message());
  }

 private:
  struct Versions {
    uint64_t seen = 0;
    uint64_t saved = 0;
  };

  absl::Status Read() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Write() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::filesystem::path file_;
  Descriptor lock_;
  mutable absl::Mutex mutex_;
  pb::Configuration configuration_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Versions> versions_ ABSL_GUARDED_BY(mutex_);
  absl::Status written_ ABSL_GUARDED_BY(mutex_);  // The last Write's result.
};

}  // namespace weightsync::server
