#include "agent/store/frame_log.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "agent/delta/header.h"

namespace weightsync {
namespace {

// A version's arenas grow with it: little is granted and not used, and large ones get huge pages.
constexpr int64_t kArenaShare = 16;
constexpr int64_t kLeastFrames = 8;
constexpr int64_t kLeastArena = 64 << 10;
constexpr int64_t kLargestArena = 16 << 20;
// Below this, evicting saves too little to be worth a whole transfer.
constexpr int64_t kLeastCapacity = 4 << 20;

}  // namespace

Frame WholeFrame(const FrameLabel& label, const ConstView& piece, Checksummed checksummed) {
  const auto bytes = std::make_shared<const std::string>(EncodeWhole(label, piece, checksummed));
  return {{label, Encoding::kWhole, piece.width, piece.elements(), piece.elements()}, *bytes, bytes};
}

Frame FrameLog::Held::ToFrame() const {
  const std::string_view frame(reinterpret_cast<const char*>(bytes.get()), size);
  return {ReadHeader(frame, Checksummed::kNo).value(), frame, bytes};
}

void FrameLog::SetCapacity(int64_t bytes) {
  absl::MutexLock lock(&mutex_);
  capacity_ = std::max(bytes, kLeastCapacity);
}

absl::Status FrameLog::Add(uint64_t version, const FrameHeader& header, std::string_view bytes) {
  absl::StatusOr<Bytes> room = Reserve(version, std::ssize(bytes));
  if (!room.ok()) return room.status();
  std::memcpy(room->get(), bytes.data(), bytes.size());
  absl::MutexLock lock(&mutex_);
  if (const auto entry = versions_.find(version); entry != versions_.end()) {
    entry->second.frames.insert_or_assign(header.label.piece, Held{*std::move(room), std::ssize(bytes)});
  }
  return absl::OkStatus();
}

absl::StatusOr<Bytes> FrameLog::Reserve(uint64_t version, int64_t bytes) {
  absl::MutexLock lock(&mutex_);
  auto found = versions_.find(version);
  if (found == versions_.end()) {
    found = versions_.emplace(version, Version{Carver(account_, Tag::kStaging, owner_)}).first;
    found->second.frames.reserve(last_count_);
  }
  Version& entry = found->second;
  const auto has_older = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return versions_.begin()->first < version;
  };
  while (has_older() && (bytes_ + bytes > capacity_ || versions_.size() > kMaxHeldVersions)) DropOldest();

  const int64_t arena = std::clamp(entry.bytes / kArenaShare, kLeastArena, kLargestArena);
  // An arena that holds only a few frames would strand much of itself.
  const bool alone = bytes >= kLeastArena && arena < kLeastFrames * bytes;
  absl::StatusOr<Bytes> room = entry.carver.Allocate(bytes, alone ? bytes : arena);
  while (!room.ok()) {
    room = entry.carver.Allocate(bytes, bytes);
    if (room.ok()) break;
    if (!has_older()) return room;
    DropOldest();
  }
  entry.bytes += bytes;
  bytes_ += bytes;
  return room;
}

std::optional<std::vector<Frame>> FrameLog::Route(uint64_t piece, std::optional<uint64_t> from,
                                                  uint64_t to) const {
  if (from == to) return std::vector<Frame>();
  std::vector<Frame> edges;
  absl::ReaderMutexLock lock(&mutex_);
  // The newest is nearly always the one that is wanted.
  for (auto held = versions_.rbegin(); held != versions_.rend(); ++held) {
    const Version& version = held->second;
    const auto found = version.frames.find(piece);
    if (found == version.frames.end()) continue;
    const FrameHeader& header = edges.emplace_back(found->second.ToFrame()).header;
    if (header.encoding != Encoding::kWhole && header.label.base == from && header.label.result == to) {
      edges.erase(edges.begin(), edges.end() - 1);
      return edges;
    }
  }
  if (edges.empty()) return std::nullopt;

  // Breadth first and backwards from the target. Weights can return to an earlier state, so there may be
  // cycles; each frame is tried once.
  struct Tail {
    uint64_t start;
    std::vector<Frame> frames;
  };
  std::deque<Tail> tails = {{to, {}}};
  std::optional<std::vector<Frame>> from_whole;
  for (; !tails.empty(); tails.pop_front()) {
    const Tail& tail = tails.front();
    if (tail.start == from) return tail.frames;
    for (auto edge = edges.begin(); edge != edges.end();) {
      if (edge->header.label.result != tail.start) {
        ++edge;
        continue;
      }
      std::vector<Frame> frames = {*edge};
      frames.insert(frames.end(), tail.frames.begin(), tail.frames.end());
      if (edge->header.encoding != Encoding::kWhole) {
        tails.push_back({edge->header.label.base, std::move(frames)});
      } else if (!from_whole) {
        from_whole = std::move(frames);
      }
      edge = edges.erase(edge);
    }
  }
  return from_whole;
}

std::optional<std::vector<Frame>> FrameLog::Replay(uint64_t piece, std::optional<uint64_t> from,
                                                   uint64_t to) const {
  std::optional<std::vector<Frame>> route = Route(piece, from, to);
  return route && (from || route->size() == 1) ? std::move(route) : std::nullopt;
}

void FrameLog::DropThrough(uint64_t version) {
  absl::MutexLock lock(&mutex_);
  while (!versions_.empty() && versions_.begin()->first <= version) DropOldest();
}

int64_t FrameLog::evictable_bytes() const {
  absl::MutexLock lock(&mutex_);
  int64_t bytes = 0;
  for (const auto& [number, version] : versions_) bytes += version.carver.mapped();
  return bytes;
}

bool FrameLog::EvictOldest() {
  absl::MutexLock lock(&mutex_);
  if (versions_.empty()) return false;
  DropOldest();
  return true;
}

void FrameLog::DropOldest() {
  last_count_ = versions_.begin()->second.frames.size();
  bytes_ -= versions_.begin()->second.bytes;
  versions_.erase(versions_.begin());
}

}  // namespace weightsync
