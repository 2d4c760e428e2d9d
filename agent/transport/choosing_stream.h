#pragma once

#include <map>

#include "agent/transport/chooser.h"
#include "agent/transport/download.h"

namespace weightsync::transport {

// One query of a Chooser's, over as many sessions as it takes.
class ChoosingStream final : public Stream {
 public:
  ChoosingStream(Chooser& chooser, pb::PieceQuery query, Gpu* gpu, Time deadline,
                 std::shared_ptr<StreamGroup> group);
  ~ChoosingStream() override;

  std::optional<absl::Status> Poll(const BatchHandler& handler) override;

 private:
  // Adds to `passed_over_`. Fails if the spec names a transport that cannot be used.
  absl::StatusOr<Chooser::Way> Choose();
  // Why that way is not to be taken now.
  absl::Status Objection(const Chooser::Way& way, bool named) const;
  absl::Status Begin();
  // Notes how far the query has come, and gives the batch its reason.
  void Track(pb::PieceBatch& batch);
  // Nothing if the query goes on with a new session.
  std::optional<absl::Status> Judge(const Outcome& outcome);
  absl::Status NamedFailure(pb::Transport transport, const absl::Status& cause) const;

  Chooser& chooser_;
  SyncContext& sync_ = *chooser_.context().sync;
  pb::PieceQuery rest_;
  Gpu* const gpu_;
  const Time deadline_;
  const std::shared_ptr<StreamGroup> group_;
  std::optional<pb::Transport> named_;  // When the way was chosen.
  std::map<pb::Transport, absl::Status> passed_over_;
  std::optional<Chooser::Way> blamed_;  // For a failure that may have been the agent's own.
  int sessions_ = 0;                    // That have ended in a row through nobody's fault.
  Chooser::Way way_;
  Time began_;
  bool proved_ = false;  // The way has carried something.
  bool version_closed_ = false;
  std::optional<Download> download_;
  absl::Status unchosen_;
};

}  // namespace weightsync::transport
