#include "agent/gpu/generation.h"

#include <set>

#include "absl/synchronization/mutex.h"

namespace weightsync::gpu {
namespace {

struct GeneratingRanks {
  static GeneratingRanks& Get() {
    static auto* const ranks = new GeneratingRanks;  // Never destroyed: a link's thread may outlive main.
    return *ranks;
  }

  absl::Mutex mutex;
  std::multiset<std::string> uuids ABSL_GUARDED_BY(mutex);
};

}  // namespace

void Generation::MoveTo(const std::string& uuid) {
  if (uuid == uuid_) return;
  const bool generating = generating_;
  Set(false);
  uuid_ = uuid;
  Set(generating);
}

void Generation::Set(bool generating) {
  if (generating == generating_) return;
  generating_ = generating;
  GeneratingRanks& ranks = GeneratingRanks::Get();
  absl::MutexLock lock(&ranks.mutex);
  if (generating) {
    ranks.uuids.insert(uuid_);
  } else {
    ranks.uuids.erase(ranks.uuids.find(uuid_));
  }
}

absl::Status CheckNotGenerating(const std::string& uuid) {
  GeneratingRanks& ranks = GeneratingRanks::Get();
  absl::MutexLock lock(&ranks.mutex);
  if (!ranks.uuids.contains(uuid)) return absl::OkStatus();
  return absl::PermissionDeniedError("an engine is generating on " + uuid + ", and NCCL would stall it.");
}

}  // namespace weightsync::gpu
