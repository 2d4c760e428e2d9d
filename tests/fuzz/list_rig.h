#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "agent/executor/list.h"
#include "agent/executor/weightsync_rank.h"

namespace weightsync::fuzz {

// A step as it lies in a list.
struct ListedStep {
  list::Step step;
  std::vector<list::Axis> axes;

  std::string Bytes() const;
};

// The rank library with a few small shards and memories. Under ASan, a touch just past any of them aborts.
class ListRig {
 public:
  enum Shard : uint32_t {
    kMatrix,  // bfloat16, 16 by 24.
    kTransposed,
    kOctets,    // The only one without marks.
    kLongRows,  // Longer than the CPU executor takes at once.
    kPadded,
    kScalar,
    kEightAxes,
    kEmpty,
    kPortable,  // On a device that has no executor.
    kArranged,  // 8 by 8, in pairs of columns.
    kCodes,     // Of kLongRows: E2M1, in groups of 6 bytes.
    kShards
  };
  static constexpr uint32_t kReadOnlyArena = list::kFirstArena;
  static constexpr uint32_t kWritableArena = list::kFirstArena + 1;
  static constexpr int64_t kMemoryBytes = 9000;  // Of each.
  // The host window begins with room for changes. The list follows.
  static constexpr int64_t kListAt = 256;

  explicit ListRig(bool writable, const char* simd = "");

  // A valid step over all of a shard. Its data is at the start of an arena, and it has no changes.
  ListedStep Whole(list::Op op, Shard shard) const;

  // Gives the shards and memories their first contents, and the window these. What does not fit is left out.
  void Load(std::string_view changes, std::string_view steps);
  // Runs what was loaded. Returns the library's error, or nothing.
  std::string Run() { return RunAt(list::kHostWindow, kListAt, list_bytes_); }
  std::string RunAt(uint32_t memory, int64_t offset, int64_t bytes);

  // All that the shards span, and all that the memories hold.
  std::string ShardBytes() const;
  std::string MemoryBytes() const;
  // Whether the bytes between the shards' elements are as Load left them.
  bool PaddingIsIntact() const;

 private:
  class SharedFile {
   public:
    SharedFile(ws_rank* rank, uint32_t memory, bool writable);
    SharedFile(const SharedFile&) = delete;
    ~SharedFile();

    std::span<char> bytes() const { return {own_, kMemoryBytes}; }

   private:
    char* own_ = nullptr;
    char* ranks_ = nullptr;  // The library's mapping of the same file.
  };

  struct Tensor {
    std::string first;
    std::vector<char> bytes;
    std::vector<char> marks;
    std::vector<size_t> padding;  // The bytes that belong to no element.
  };

  void AddShard(list::Type type, int width, const std::vector<std::array<int64_t, 2>>& axes,
                int device = WS_CPU);
  void CheckCopy(const ws_copy& copy) const;

  std::vector<ws_shard> shards_;
  std::vector<Tensor> tensors_;
  std::vector<ws_marks> marks_;
  ws_arrangement arrangement_{};
  ws_encoding encoding_{};
  std::vector<float> factors_ = std::vector<float>(2 * 66, 0.5F);
  std::vector<char> inbound_ = std::vector<char>(WS_INBOUND_BYTES);
  std::vector<char> outbound_ = std::vector<char>(WS_OUTBOUND_BYTES);
  std::unique_ptr<ws_rank, decltype(&ws_close)> rank_;
  std::vector<std::unique_ptr<SharedFile>> memories_;  // The window first.
  int64_t list_bytes_ = 0;
};

// Changes at these positions, as they lie in the window, with numbers of any width.
std::string ChangesAt(const std::vector<uint32_t>& positions);

}  // namespace weightsync::fuzz
