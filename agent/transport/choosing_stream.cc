#include "agent/transport/choosing_stream.h"

#include "absl/strings/str_join.h"
#include "common/rpc.h"
#include "common/status.h"

namespace weightsync::transport {
namespace {

// A session may end through nobody's fault, as one that was kept does when its sender restarts.
constexpr int kMostBlamelessEnds = 3;
constexpr std::chrono::seconds kQuickFailure(1);

std::string Called(pb::Transport transport) {
  return transport == pb::HOST ? "The host transport" : NameOf(transport);
}

}  // namespace

ChoosingStream::ChoosingStream(Chooser& chooser, pb::PieceQuery query, Gpu* gpu, Time deadline,
                               std::shared_ptr<StreamGroup> group)
    : chooser_(chooser), rest_(std::move(query)), gpu_(gpu), deadline_(deadline), group_(std::move(group)) {
  unchosen_ = Begin();
}

ChoosingStream::~ChoosingStream() {
  if (blamed_ && download_ && !download_->session()->state().heard) chooser_.Forgive(*blamed_);
}

absl::Status ChoosingStream::NamedFailure(pb::Transport transport, const absl::Status& cause) const {
  return Unavailable("spec.transfer.transport is ", NameOf(transport), ", and that failed with the agent at ",
                     chooser_.address(), ": ", cause.message());
}

absl::Status ChoosingStream::Objection(const Chooser::Way& way, bool named) const {
  const Capabilities capabilities = way.backend->capabilities();
  if (capabilities.on_gpu && way.gpu == nullptr) {
    return named ? Unavailable("no rank of this sync on this node is on a GPU that the agent can use.")
                 : absl::NotFoundError("");
  }
  absl::Status usable = way.backend->Usable(way.gpu.get());
  // A link is made before the pause, when its GPU is still generating.
  if ((absl::IsNotFound(usable) && named) || (absl::IsPermissionDenied(usable) && rest_.has_connect()))
    usable = absl::OkStatus();
  if (absl::IsNotFound(usable)) return usable;
  RETURN_IF_ERROR(sync_.Permits(capabilities));
  RETURN_IF_ERROR(usable);
  return named ? absl::OkStatus() : chooser_.Paused(way);
}

absl::StatusOr<Chooser::Way> ChoosingStream::Choose() {
  named_ = sync_.named();
  if (rest_.has_describe()) return Chooser::Way();
  for (const std::unique_ptr<Backend>& backend : sync_.backends) {
    const Capabilities capabilities = backend->capabilities();
    const pb::Transport transport = capabilities.transport;
    const bool named = named_ == transport;
    Chooser::Way way{backend.get()};
    if (transport == pb::HOST) return way;
    if ((named_ && !named) || passed_over_.contains(transport)) continue;
    if (capabilities.on_gpu) {
      if (!rest_.get().paused() && !rest_.has_connect()) continue;
      // Where the spec insists, a rank with no device window borrows a GPU.
      const std::vector<std::shared_ptr<GpuContext>> others = named ? sync_.gpus.All() : decltype(others)();
      way.gpu = gpu_ != nullptr ? gpu_->shared_from_this() : others.empty() ? nullptr : others.front()->gpu();
    }
    const absl::Status objection = Objection(way, named);
    if (objection.ok()) return way;
    if (named && !absl::IsPermissionDenied(objection)) return NamedFailure(transport, objection);
    if (!absl::IsNotFound(objection)) passed_over_[transport] = objection;
  }
  return Unavailable("it has no transport.");
}

absl::Status ChoosingStream::Begin() {
  download_.reset();
  ASSIGN_OR_RETURN(way_, Choose());
  if (rest_.has_get()) {
    const bool on_device = way_.gpu != nullptr && gpu_ != nullptr && !rest_.get().via_host();
    rest_.mutable_get()->set_buffer_bytes(on_device ? gpu_->unit_bytes() : 0);
  }
  began_ = Clock::now();
  proved_ = false;
  download_.emplace(chooser_.TakeSession(way_), rest_, deadline_, group_);
  group_->Wake();
  return absl::OkStatus();
}

void ChoosingStream::Track(pb::PieceBatch& batch) {
  if (IsIdle(batch)) return;
  sessions_ = 0;
  if (rest_.has_get()) {
    for (const pb::Delivery& delivery : batch.deliveries())
      rest_.mutable_get()->add_answered(delivery.piece());
  } else if (rest_.has_watch() && batch.closed()) {
    rest_.set_version(batch.version());
    version_closed_ = true;
  }
  if (batch.deliveries().empty()) return;
  if (!std::exchange(proved_, true)) {
    chooser_.Forgive(way_);
    const auto nccl = passed_over_.find(pb::NCCL);
    if (way_.gpu != nullptr || nccl != passed_over_.end()) {
      const bool fault = way_.gpu == nullptr && !absl::IsPermissionDenied(nccl->second);
      chooser_.context().note(chooser_.address(), fault ? nccl->second : absl::OkStatus());
    }
  }
  std::vector<std::string> sentences;
  bool fault = false;
  for (const auto& [transport, cause] : passed_over_) {
    sentences.push_back(absl::StrCat(Called(batch.transport()), " was used in place of ", NameOf(transport),
                                     ": ", cause.message()));
    fault |= !absl::IsPermissionDenied(cause);
  }
  if (const absl::Status degraded = download_->session()->state().degraded; !degraded.ok()) {
    sentences.push_back(absl::StrCat(Called(batch.transport()), " from the agent at ", chooser_.address(),
                                     " is slower than it could be: ", degraded.message()));
    fault |= !absl::IsPermissionDenied(degraded);
  }
  if (sentences.empty()) return;
  batch.mutable_fallback()->set_code(fault ? pb::Reason::HOST_TRANSPORT : pb::Reason::NOTE);
  batch.mutable_fallback()->set_detail(absl::StrJoin(sentences, " "));
}

std::optional<absl::Status> ChoosingStream::Poll(const BatchHandler& handler) {
  RETURN_IF_ERROR(unchosen_);
  // A Watch outlasts the reasons for its way. Between two versions it can change at little cost.
  const bool between_versions = std::exchange(version_closed_, false);
  if (between_versions && Chooser::IsDueForRenewal(way_, *download_->session())) {
    RETURN_IF_ERROR(Begin());
  } else if (rest_.has_watch() && (named_ != sync_.named() || (between_versions && !passed_over_.empty()))) {
    passed_over_.clear();
    if (const absl::StatusOr<Chooser::Way> best = Choose(); best.value_or(Chooser::Way()) != way_)
      RETURN_IF_ERROR(Begin());
  }
  absl::Status handled;
  const std::optional<Outcome> outcome = download_->Poll([&](pb::PieceBatch&& batch, const Payload& payload) {
    Track(batch);
    return handled = handler(std::move(batch), payload);
  });
  RETURN_IF_ERROR(handled);
  if (!outcome) return std::nullopt;
  if (download_->reusable()) chooser_.KeepSession(way_, download_->session());
  if (std::optional<absl::Status> ended = Judge(*outcome)) return ended;
  RETURN_IF_ERROR(Begin());
  return std::nullopt;
}

std::optional<absl::Status> ChoosingStream::Judge(const Outcome& outcome) {
  const auto& [kind, cause] = outcome;
  const ReceiverSession& session = *download_->session();
  const ReceiverSession::State state = session.state();
  const bool stale = session.opened() < began_ && !state.heard && kind != pb::Ending::FORBIDDEN;
  const bool blameless = kind == pb::Ending::LINK_FAILED && absl::IsCancelled(cause);
  if (kind > pb::Ending::BUSY && (stale || blameless) && ++sessions_ <= kMostBlamelessEnds)
    return std::nullopt;

  const pb::Transport transport = session.capabilities().value_or(Capabilities()).transport;
  if (transport == pb::HOST && kind == pb::Ending::LINK_FAILED && absl::IsDeadlineExceeded(cause))
    return std::nullopt;
  if (kind == pb::Ending::ANSWERED || kind == pb::Ending::REFUSED || transport == pb::HOST)
    return FromGrpc(ToGrpc(cause), chooser_.address());
  const bool choice =
      kind == pb::Ending::BUSY || (kind == pb::Ending::LINK_FAILED && absl::IsPermissionDenied(cause));
  if (named_ == transport && !choice) return NamedFailure(transport, cause);
  passed_over_[transport] = cause;
  if (!choice) {
    chooser_.NoteFailure(way_, cause, /*quick=*/state.via.empty() && Clock::now() < began_ + kQuickFailure);
    blamed_ = way_;
  }
  return std::nullopt;
}

}  // namespace weightsync::transport
