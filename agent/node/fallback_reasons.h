#pragma once

#include <map>
#include <string>

#include "absl/synchronization/mutex.h"
#include "agent/coordinator/rank_call.h"
#include "common/text.h"

namespace weightsync::node {

// Why a node's ranks on GPUs go through host memory, for the sync's status. Thread-safe.
class FallbackReasons {
 public:
  // An empty note ends the last.
  void OfRank(uint64_t member, std::string note) {
    absl::MutexLock lock(&mutex_);
    ranks_.erase(member);
    if (!note.empty()) ranks_[member] = std::move(note);
  }

  // `version` is the newest that is committed.
  void OfPeer(const std::string& address, const absl::Status& cause, uint64_t version) {
    absl::MutexLock lock(&mutex_);
    peers_.erase(address);
    if (cause.ok()) return;
    peers_[address] = {absl::StrCat("Bytes from the agent at ", address, " do not come by NCCL: ",
                                    Clipped(std::string(cause.message()), coordinator::kMaxCause)),
                       version};
  }

  // The first of them. A peer's lapses once a version has passed without it, as that peer may be gone.
  std::string First(uint64_t version) const {
    absl::MutexLock lock(&mutex_);
    if (!ranks_.empty()) return ranks_.begin()->second;
    for (const auto& [address, note] : peers_) {
      if (note.second + 1 >= version) return note.first;
    }
    return "";
  }

 private:
  mutable absl::Mutex mutex_;
  std::map<uint64_t, std::string> ranks_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::pair<std::string, uint64_t>> peers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::node
