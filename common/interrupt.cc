#include "common/interrupt.h"

namespace weightsync {

Interrupt::Watch::Watch(Interrupt& interrupt, Wake wake) : interrupt_(interrupt) {
  absl::MutexLock lock(&interrupt_.mutex_);
  if (!interrupt_.status_.ok()) wake(interrupt_.status_);
  entry_ = interrupt_.watches_.insert(interrupt_.watches_.end(), std::move(wake));
}

Interrupt::Watch::~Watch() {
  absl::MutexLock lock(&interrupt_.mutex_);
  interrupt_.watches_.erase(entry_);
}

void Interrupt::Raise(const absl::Status& cause) {
  absl::MutexLock lock(&mutex_);
  if (!status_.ok()) return;
  status_ = cause;
  for (const auto& wake : watches_) wake(cause);
}

absl::Status Interrupt::status() const {
  absl::MutexLock lock(&mutex_);
  return status_;
}

bool Interrupt::Sleep(Duration duration) const {
  absl::MutexLock lock(&mutex_);
  return !AwaitUntil(mutex_, Clock::now() + duration,
                     [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !status_.ok(); });
}

}  // namespace weightsync
