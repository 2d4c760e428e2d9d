#include "agent/transport/chooser.h"

#include "agent/transport/choosing_stream.h"

namespace weightsync::transport {
namespace {

// In multiples of SyncContext::patience.
constexpr int kFirstPause = 5;
constexpr int kLongestPause = 160;
constexpr int kLifeOfDegraded = 2;
// This only has to outlast the gap between two fetches.
constexpr std::chrono::seconds kFirstPauseAfterRefusal(2);
constexpr std::chrono::minutes kLongestPauseAfterRefusal(5);

bool HasFailed(const std::shared_ptr<ReceiverSession>& session) {
  return session->state().failure.has_value();
}

void HangUp(ReceiverSession& session) {
  session.Close({pb::Ending::REFUSED, absl::CancelledError("it is no longer needed.")});
}

}  // namespace

std::unique_ptr<Stream> Chooser::Open(const pb::PieceQuery& query, Gpu* gpu, Time deadline,
                                      const std::shared_ptr<StreamGroup>& group) {
  return std::make_unique<ChoosingStream>(*this, query, gpu, deadline, group);
}

void Chooser::Release() {
  absl::MutexLock lock(&mutex_);
  for (auto& [key, record] : records_) {
    for (const std::shared_ptr<ReceiverSession>& session : std::exchange(record.idle, {})) HangUp(*session);
  }
}

bool Chooser::blank() {
  absl::MutexLock lock(&mutex_);
  return std::ranges::all_of(records_, [](const auto& entry) {
    return std::ranges::all_of(entry.second.idle, HasFailed) && !entry.second.backoff.waiting();
  });
}

std::shared_ptr<ReceiverSession> Chooser::TakeSession(const Way& way) {
  {
    absl::MutexLock lock(&mutex_);
    std::vector<std::shared_ptr<ReceiverSession>>& idle = records_[KeyOf(way)].idle;
    std::erase_if(idle, HasFailed);
    if (!idle.empty()) {
      std::shared_ptr<ReceiverSession> last = std::move(idle.back());
      idle.pop_back();
      return last;
    }
  }
  return ReceiverSession::Open(context_.dial(HostPort::Parse(HostPortOf(address_)).value_or(HostPort())),
                               way.backend,
                               {.end = Link::End::kReceiver,
                                .sync = context_.sync,
                                .peer = address_,
                                .gpu = way.gpu,
                                .patience = context_.sync->patience()});
}

bool Chooser::IsDueForRenewal(const Way& way, const ReceiverSession& session) {
  const absl::Status degraded = session.state().degraded;
  // A communicator is too costly to make anew for that.
  return way.gpu == nullptr && !degraded.ok() && !absl::IsPermissionDenied(degraded) &&
         Clock::now() > session.opened() + kLifeOfDegraded * session.sync().patience();
}

void Chooser::KeepSession(const Way& way, std::shared_ptr<ReceiverSession> session) {
  if (IsDueForRenewal(way, *session)) return HangUp(*session);
  absl::MutexLock lock(&mutex_);
  records_[KeyOf(way)].idle.push_back(std::move(session));
}

absl::Status Chooser::Paused(const Way& way) const {
  absl::MutexLock lock(&mutex_);
  const auto found = records_.find(KeyOf(way));
  return found != records_.end() && found->second.backoff.waiting() ? found->second.cause : absl::OkStatus();
}

void Chooser::NoteFailure(const Way& way, const absl::Status& cause, bool quick) {
  const Duration patience = context_.sync->patience();
  absl::MutexLock lock(&mutex_);
  Record& record = records_[KeyOf(way)];
  if (record.backoff.waiting()) return;  // Several ranks have found the same.
  record.cause = cause;
  quick ? record.backoff.Fail(kFirstPauseAfterRefusal, kLongestPauseAfterRefusal)
        : record.backoff.Fail(kFirstPause * patience, kLongestPause * patience);
}

void Chooser::Forgive(const Way& way) {
  absl::MutexLock lock(&mutex_);
  records_[KeyOf(way)].backoff.Reset();
}

}  // namespace weightsync::transport
