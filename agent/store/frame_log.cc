#include "agent/store/frame_log.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "common/status.h"

namespace weightsync::store {

// Below this, evicting saves too little to be worth a whole transfer.
constexpr int64_t kLeastCapacity = 4 << 20;

Frame WholeFrame(const delta::FrameLabel& label, const ConstView& piece, delta::Checksummed checksummed) {
  const auto bytes = std::make_shared<const std::string>(delta::EncodeWhole(label, piece, checksummed));
  return {{label, delta::Encoding::kWhole, piece.width, piece.elements(), piece.elements()}, *bytes, bytes};
}

int64_t SizeOf(std::span<const Frame> route) {
  int64_t bytes = 0;
  for (const Frame& frame : route) bytes += frame.size();
  return bytes;
}

absl::Status CheckRoute(std::span<const Frame> route, const PieceList& list, uint32_t index,
                        std::optional<uint64_t> held, uint64_t target) {
  for (const Frame& frame : route) {
    const delta::FrameHeader& header = frame.header;
    if (header.label.piece != list.id(index) || header.width != list.width(index) ||
        header.elements != list.elements(index)) {
      return CheckError("a frame is for another piece");
    }
    if (header.encoding != delta::Encoding::kWhole && header.label.from != held)
      return CheckError("a delta is for other bytes than the engine holds");
    held = header.label.result;
  }
  return held == target ? absl::OkStatus() : CheckError("the frames lead to another version");
}

Frame FrameLog::Held::ToFrame() const {
  const std::string_view frame(reinterpret_cast<const char*>(bytes.get()), size);
  return {delta::ReadHeader(frame, delta::Checksummed::kNo).value(), frame, bytes};
}

void FrameLog::SetCapacity(int64_t bytes) {
  absl::MutexLock lock(&mutex_);
  capacity_ = std::max(bytes, kLeastCapacity);
}

absl::Status FrameLog::Add(uint64_t version, const delta::FrameHeader& header, std::string_view bytes) {
  ASSIGN_OR_RETURN(Bytes room, Reserve(version, std::ssize(bytes)));
  std::memcpy(room.get(), bytes.data(), bytes.size());
  absl::MutexLock lock(&mutex_);
  const auto entry = versions_.find(version);
  if (entry == versions_.end()) return BudgetError(owner_, " made way for memory that a call needed.");
  entry->second.frames.insert_or_assign(header.label.piece, Held{std::move(room), std::ssize(bytes)});
  return absl::OkStatus();
}

absl::StatusOr<Bytes> FrameLog::Reserve(uint64_t version, int64_t bytes) {
  absl::MutexLock lock(&mutex_);
  auto found = versions_.find(version);
  if (found == versions_.end()) {
    Version empty{{account_, Tag::kStaging, owner_}, {account_, owner_}};
    found = versions_.emplace(version, std::move(empty)).first;
    found->second.frames.reserve(last_count_);
  }
  Version& entry = found->second;
  const auto has_older = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return versions_.begin()->first < version;
  };
  while (has_older() && (bytes_ + bytes > capacity_ || versions_.size() > kMaxHeldVersions)) DropOldest();
  const auto index_bytes = static_cast<int64_t>(entry.frames.capacity() * (sizeof(Held) + 9));
  while (has_older() && !entry.index.HasRoom(index_bytes)) DropOldest();
  RETURN_IF_ERROR(entry.index.Set(index_bytes));
  while (has_older() && !entry.carver.HasRoom(bytes)) DropOldest();
  ASSIGN_OR_RETURN(Bytes room, entry.carver.Allocate(bytes));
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
    const auto found = held->second.frames.find(piece);
    if (found == held->second.frames.end()) continue;
    const delta::FrameHeader& header = edges.emplace_back(found->second.ToFrame()).header;
    if (header.encoding != delta::Encoding::kWhole && header.label.from == from &&
        header.label.result == to) {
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
    std::erase_if(edges, [&](const Frame& edge) {
      if (edge.header.label.result != tail.start) return false;
      std::vector<Frame> frames = {edge};
      frames.insert(frames.end(), tail.frames.begin(), tail.frames.end());
      if (edge.header.encoding != delta::Encoding::kWhole) {
        tails.push_back({edge.header.label.from, std::move(frames)});
      } else if (!from_whole) {
        from_whole = std::move(frames);
      }
      return true;
    });
  }
  return from_whole;
}

std::optional<std::vector<Frame>> FrameLog::Replay(uint64_t piece, std::optional<uint64_t> from,
                                                   uint64_t to) const {
  std::optional<std::vector<Frame>> route = Route(piece, from, to);
  return route && (from || route->size() == 1) ? std::move(route) : std::nullopt;
}

std::optional<Frame> FrameLog::Find(uint64_t version, uint64_t piece) const {
  absl::ReaderMutexLock lock(&mutex_);
  const auto held = versions_.find(version);
  if (held == versions_.end()) return std::nullopt;
  const auto found = held->second.frames.find(piece);
  return found == held->second.frames.end() ? std::nullopt : std::optional(found->second.ToFrame());
}

void FrameLog::DropThrough(uint64_t version) {
  absl::MutexLock lock(&mutex_);
  while (!versions_.empty() && versions_.begin()->first <= version) DropOldest();
}

int64_t FrameLog::EvictableBytes(Need) const {
  absl::MutexLock lock(&mutex_);
  int64_t bytes = 0;
  for (const auto& [number, version] : versions_)
    bytes += number < protected_ ? version.carver.mapped() + version.index.granted() : 0;
  return bytes;
}

bool FrameLog::Evict(Need) {
  absl::MutexLock lock(&mutex_);
  if (versions_.empty() || versions_.begin()->first >= protected_) return false;
  DropOldest();
  return true;
}

void FrameLog::DropOldest() {
  last_count_ = versions_.begin()->second.frames.size();
  bytes_ -= versions_.begin()->second.bytes;
  versions_.erase(versions_.begin());
}

}  // namespace weightsync::store
