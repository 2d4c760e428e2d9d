#pragma once

#include <map>
#include <memory>
#include <string>

#include "agent/transport/receiver_session.h"
#include "common/backoff.h"

namespace weightsync::transport {

// What the choosers of one sync share.
struct ChooserContext {
  std::shared_ptr<SyncContext> sync;
  std::function<std::shared_ptr<Connection>(const HostPort&)> dial;
  Network::NcclNote note;
};

// Another agent, by the fastest back end that the spec allows and that works. Under Auto, a query whose link
// fails goes on by the next from where it was. It keeps the sessions that no query is using. Thread-safe.
class Chooser final : public Peer {
 public:
  // A back end, with the GPU that it runs on. Without a back end, a session has no link.
  struct Way {
    bool operator==(const Way&) const = default;

    Backend* backend = nullptr;
    std::shared_ptr<Gpu> gpu;
  };

  Chooser(ChooserContext context, std::string address)
      : context_(std::move(context)), address_(std::move(address)) {}
  ~Chooser() override { Release(); }

  absl::Status Read(const pb::PieceQuery& query, Gpu* gpu, const Wait& wait,
                    const BatchHandler& handler) override {
    return ReadByOpening(*this, query, gpu, wait, handler);
  }
  std::unique_ptr<Stream> Open(const pb::PieceQuery& query, Gpu* gpu, Time deadline,
                               const std::shared_ptr<StreamGroup>& group) override;
  void Release();
  // Whether it has no session that works, and no failure to remember.
  bool blank();

  const ChooserContext& context() const { return context_; }
  const std::string& address() const { return address_; }
  // One that was kept, or else a new one.
  std::shared_ptr<ReceiverSession> TakeSession(const Way& way);
  void KeepSession(const Way& way, std::shared_ptr<ReceiverSession> session);
  // Whether its link has lacked an interface or a rail for long enough to try that again.
  static bool IsDueForRenewal(const Way& way, const ReceiverSession& session);
  // Fails, with the last cause, while Auto should leave that way alone.
  absl::Status Paused(const Way& way) const;
  // A failure that was quick to find, such as a refusal, is cheap to try again.
  void NoteFailure(const Way& way, const absl::Status& cause, bool quick);
  void Forgive(const Way& way);

 private:
  using Key = std::pair<const Backend*, std::string>;
  struct Record {
    std::vector<std::shared_ptr<ReceiverSession>> idle;
    Backoff backoff;
    absl::Status cause;
  };

  static Key KeyOf(const Way& way) { return {way.backend, way.gpu != nullptr ? way.gpu->uuid() : ""}; }

  const ChooserContext context_;
  const std::string address_;
  mutable absl::Mutex mutex_;
  std::map<Key, Record> records_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::transport
