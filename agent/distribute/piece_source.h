#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "agent/store/frame_log.h"
#include "agent/transport/transport.h"

namespace weightsync::distribute {

// Searches take this many pieces at a time, which bounds their messages and their memory.
inline constexpr size_t kMostRequests = 1 << 15;

// See pb::CommitRecord::incarnation.
struct VersionId {
  bool operator==(const VersionId&) const = default;
  uint64_t number = 0;
  uint64_t incarnation = 0;
};

// What went wrong in searches, and was made good.
struct FetchStats {
  void Merge(const FetchStats& other) {
    damaged_frames += other.damaged_frames;
    if (!passed_over) passed_over = other.passed_over;
    if (!refusal) refusal = other.refusal;
    if (!fallback) fallback = other.fallback;
    unshared.Update(other.unshared);
  }

  int64_t damaged_frames = 0;
  std::optional<std::string> passed_over;  // Which relay was, and why.
  std::optional<std::string> refusal;      // A trainer node's last refusal of memory.
  std::optional<pb::Reason> fallback;      // Why pieces came a slower way than they might have.
  absl::Status unshared;                   // Why the node could not keep pieces for other readers.
};

// Who searches, and for which version.
struct Search {
  enum class Reader {
    kTakesLoans,
    kTakesFrames,
    kPeer,  // A node further down the chain. It takes frames, with their checksums.
  };

  VersionId version;
  uint64_t lane;
  Reader reader;
  bool fresh;  // The reader holds no version.
  Wait wait;
  FetchStats& stats;
  // Is called before each wait, and at each sign of life. An error ends the search.
  std::function<absl::Status()> idle = [] { return absl::OkStatus(); };
  Gpu* gpu = nullptr;      // That the pieces are bound for.
  bool via_host = false;   // Even so, they must come as frames.
  bool paused = false;     // The reader is an engine rank that has paused.
  bool may_defer = false;  // The reader can learn fingerprints as it gets the pieces.
};

struct ManifestRequest {
  const PieceList* list;
  std::shared_ptr<const pb::Manifest> manifest;  // Null until it is found.
};

struct PieceRequest {
  uint64_t id() const { return list->id(index); }
  Piece piece() const { return (*list)[index]; }

  const PieceList* list;
  uint32_t index;
  uint32_t number;  // The reader's own name for it.
  std::optional<uint64_t> held;
  std::optional<uint64_t> target;  // If it is deferred, the source sets it.
  bool done = false;
  bool searched = false;  // A relay or the cache has asked the trainer's node for it, in vain.
  absl::Status damage;    // Of the last frames that came for it.
};

// What takes a piece to its target. With neither frames nor a loan, the reader holds it already.
struct Delivery {
  std::vector<Frame> frames;
  std::optional<store::Loan> loan;
  // If it came from another process: that one's address, and how its checksums fared.
  const std::string* sender = nullptr;
  absl::Status checksums;
};

// A place that may have pieces. It answers what it can, in any order, and leaves the rest.
class PieceSource {
 public:
  using Requests = std::span<PieceRequest* const>;
  using Handler = absl::FunctionRef<absl::Status(PieceRequest&, Delivery&&)>;

  virtual ~PieceSource() = default;
  virtual absl::Status Describe(Search&, std::span<ManifestRequest* const>) { return absl::OkStatus(); }
  // An error of the handler's ends it, and is what it returns.
  virtual absl::Status Get(Search& search, Requests requests, Handler handler) = 0;
  // Whether what it sends crosses a network, so that asking again may go better.
  virtual bool remote() const { return false; }
};

// A source that is alive may still be too slow. From half-way to the deadline, pieces must come at a rate
// that would meet it.
class ProgressDeadline {
 public:
  ProgressDeadline(size_t pieces, Time deadline)
      : pieces_(std::max<size_t>(pieces, 1)), span_(deadline - start_) {}

  void Count() { ++done_; }
  // When the next piece is late.
  Time due() const {
    const double share = static_cast<double>(done_) / static_cast<double>(pieces_);
    return start_ + std::chrono::duration_cast<Duration>(span_ * std::clamp(share, 0.5, 0.99));
  }

 private:
  Time start_ = Clock::now();
  size_t pieces_;
  Duration span_;
  size_t done_ = 0;
};

}  // namespace weightsync::distribute

namespace weightsync {
using distribute::PieceRequest, distribute::PieceSource, distribute::Search, distribute::VersionId;
}  // namespace weightsync
