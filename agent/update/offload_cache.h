#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "agent/audit/snapshot.h"

namespace weightsync::update {

// The copies that a node's offloaded ranks have made of what no store holds. Ranks whose copies would be
// equal share one. Thread-safe.
class OffloadCache {
 public:
  // Not a std::atomic<std::shared_ptr>, whose load in libstdc++ 12 races with a later store.
  class Item {
   public:
    std::shared_ptr<const audit::Snapshot> load() const {
      absl::MutexLock lock(&mutex_);
      return snapshot_;
    }
    void store(std::shared_ptr<const audit::Snapshot> snapshot) {
      absl::MutexLock lock(&mutex_);
      snapshot_.swap(snapshot);  // So the old one is freed without the lock.
    }

   private:
    mutable absl::Mutex mutex_;
    std::shared_ptr<const audit::Snapshot> snapshot_ ABSL_GUARDED_BY(mutex_);
  };

  // The item lasts as long as some rank holds it. `key` stands for its contents. One that is kept
  // `until_version` is a copy of an engine's own load, and is emptied once there is a version to wake to.
  std::shared_ptr<Item> Get(uint64_t key, bool until_version) {
    absl::MutexLock lock(&mutex_);
    std::erase_if(items_, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<Item> item = items_[{key, until_version}].lock();
    if (item == nullptr) items_[{key, until_version}] = item = std::make_shared<Item>();
    return item;
  }

  void NoteVersion() {
    absl::MutexLock lock(&mutex_);
    for (const auto& [key, held] : items_) {
      if (const std::shared_ptr<Item> item = key.second ? held.lock() : nullptr) item->store({});
    }
  }

 private:
  absl::Mutex mutex_;
  std::map<std::pair<uint64_t, bool>, std::weak_ptr<Item>> items_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::update
