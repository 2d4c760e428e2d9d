// How a sink passes whole tensors from the node's copy to an engine's own loader.

#include "agent/sync/sink.h"

namespace weightsync {
namespace {

// The client holds this much at a time, or one tensor if that is larger.
constexpr int64_t kStagedBytes = 64 << 20;

}  // namespace

std::optional<int64_t> Sink::DeltaSize(const Entry& entry, std::optional<uint64_t> held) const {
  const StoredPiece* stored = Stored(entry);
  if (!held || !(entry.local || (stored != nullptr && stored->fingerprint() == entry.target)))
    return std::nullopt;
  if (held == entry.target) return 0;
  const FrameLog& log = entry.local ? context_.own_deltas : context_.inbox.frames();
  const auto route = log.Route(entry.piece.id, held, entry.target);
  if (!route || route->empty() || route->front().header.label.base == 0) return std::nullopt;
  return SizeOf(*route);
}

absl::Status Sink::Load(Job& job) {
  if (base_ != nullptr && job.base_hold == nullptr)
    job.base_hold = context_.base.Hold(job.round.version(), job.wait);
  const size_t own = port_.own_shards();
  std::vector<std::vector<size_t>> pieces(port_.loaded);  // Of each tensor.
  for (size_t i = 0; i < entries_.size(); ++i) {
    Entry& entry = entries_[i];
    if (!entry.streamed) continue;
    entry.delta_size = job.round.whole() ? std::nullopt : DeltaSize(entry, verifier_.held(i));
    entry.damaged = false;
    verifier_.Forget(i);
    pieces[entry.region.shard - own].push_back(i);
  }

  for (uint32_t next = 0; next < port_.loaded;) {
    pb::Hook stage;
    std::vector<size_t> staged;
    int64_t bytes = 0;
    for (; next < port_.loaded; ++next) {
      const Shard& tensor = port_.layout->shards[own + next];
      const int64_t size = tensor.box.elements() * tensor.dtype.width;
      if (bytes > 0 && bytes + size > kStagedBytes) break;
      bytes += size;
      stage.add_shards(next);
      staged.insert(staged.end(), pieces[next].begin(), pieces[next].end());
    }
    const absl::StatusOr<Grant> grant =
        context_.account.Acquire(Tag::kStaging, "the loader's input in " + port_.name, bytes);
    if (!grant.ok()) return grant.status();
    RETURN_IF_ERROR(Stage(job, std::move(stage), staged));
    if (!job.done.missing().empty()) return port_.pump->RunHook(pb::Hook::STAGE, job.wait).status();
    pb::Hook hand;
    hand.set_last(next == port_.loaded);
    RETURN_IF_ERROR(port_.pump->RunHook(pb::Hook::HAND, job.wait, std::move(hand)).status());
    job.tally.stopwatch.Lap("load");
  }
  Age();
  return absl::OkStatus();
}

absl::Status Sink::Stage(Job& job, pb::Hook hook, const std::vector<size_t>& pieces) {
  RETURN_IF_ERROR(port_.pump->RunHook(pb::Hook::STAGE, job.wait, std::move(hook)).status());
  RETURN_IF_ERROR(Apply(job, pieces, Sending::kWhole));
  job.tally.stopwatch.Lap("apply");
  return job.done.missing().empty() ? Mend(job, pieces) : absl::OkStatus();
}

}  // namespace weightsync
