#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "operator/loop/reflector.h"
#include "operator/reconcile/objects.h"

namespace weightsync {

// The objects of one kind, by "namespace/name". Thread-safe.
template <typename T>
class Cache final : public Mirror {
 public:
  using Object = std::shared_ptr<const T>;
  // Either may be null. It is called without a lock, and only for a change that shows in T.
  using Listener = std::function<void(const Object& before, const Object& after)>;

  explicit Cache(Listener listener) : listener_(std::move(listener)) {}

  Object Find(const std::string& key) const {
    absl::MutexLock lock(&mutex_);
    const auto found = objects_.find(key);
    return found == objects_.end() ? nullptr : found->second;
  }

  // With an empty namespace, those of all.
  std::vector<Object> In(const std::string& name_space) const {
    const std::string prefix = name_space.empty() ? "" : name_space + "/";
    std::vector<Object> found;
    absl::MutexLock lock(&mutex_);
    for (auto it = objects_.lower_bound(prefix); it != objects_.end() && it->first.starts_with(prefix); ++it)
      found.push_back(it->second);
    return found;
  }

  size_t size() const {
    absl::MutexLock lock(&mutex_);
    return objects_.size();
  }

  // Shows a write of ours before the watch does, unless something else has come first.
  void Replace(const Object& before, const kube::Json& written) {
    const Object after = std::make_shared<T>(T::Read(written));
    absl::MutexLock lock(&mutex_);
    const auto found = objects_.find(after->meta.key());
    if (found != objects_.end() && found->second == before) found->second = after;
  }

  void BeginList() override { listed_.clear(); }

  void Listed(const kube::Json& json) override {
    Object object = std::make_shared<T>(T::Read(json));
    // Sharing what has not changed keeps a second list from doubling the memory.
    if (Object known = Find(object->meta.key()); known != nullptr && *known == *object)
      object = std::move(known);
    listed_[object->meta.key()] = object;
  }

  void EndList() override {
    const Objects after = std::exchange(listed_, {});
    mutex_.Lock();
    Objects before = std::exchange(objects_, after);
    mutex_.Unlock();
    for (const auto& [key, object] : after) {
      const auto known = before.extract(key);
      Tell(known ? known.mapped() : nullptr, object);
    }
    for (const auto& [key, vanished] : before) Tell(vanished, nullptr);
  }

  void Changed(const kube::Json& json, bool deleted) override {
    const Object after = std::make_shared<T>(T::Read(json));
    const std::string key = after->meta.key();
    mutex_.Lock();
    const Object before = std::exchange(objects_[key], after);
    if (deleted) objects_.erase(key);
    mutex_.Unlock();
    Tell(before, deleted ? nullptr : after);
  }

 private:
  using Objects = std::map<std::string, Object>;

  void Tell(const Object& before, const Object& after) const {
    if (before != after && (!before || !after || *before != *after)) listener_(before, after);
  }

  const Listener listener_;
  mutable absl::Mutex mutex_;
  Objects objects_ ABSL_GUARDED_BY(mutex_);
  Objects listed_;  // The reflector's thread's.
};

}  // namespace weightsync
