#include "agent/update/lookahead.h"

namespace weightsync::update {

void Lookahead::OnDue(std::function<void()> wake) {
  absl::MutexLock lock(&mutex_);
  wake_ = std::move(wake);
  Restart();
}

void Lookahead::NoteCommit(uint64_t version) {
  absl::MutexLock lock(&mutex_);
  if (std::exchange(committed_, version) != version) Restart();
}

void Lookahead::BeginCall() {
  absl::MutexLock lock(&mutex_);
  ++calls_;
  Restart();
}

void Lookahead::EndCall(uint64_t held) {
  absl::MutexLock lock(&mutex_);
  --calls_;
  passed_ = held;
  Restart();
}

void Lookahead::Restart() {
  if (due_ != nullptr) std::exchange(due_, nullptr)->Raise(absl::CancelledError());
  if (wake_ == nullptr || calls_ > 0 || passed_ == 0 || committed_ <= passed_) return;
  due_ = std::make_shared<Interrupt>();
  wake_();
}

void Lookahead::Run(const std::function<void(uint64_t, Interrupt&)>& prepare) {
  mutex_.Lock();
  const std::shared_ptr<Interrupt> due = due_;
  const uint64_t version = committed_;
  mutex_.Unlock();
  if (due == nullptr) return;
  prepare(version, *due);
  absl::MutexLock lock(&mutex_);
  if (due_ != due) return;
  due_ = nullptr;
  passed_ = version;
}

}  // namespace weightsync::update
