#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "agent/tensor/view.h"

namespace weightsync::kernels {

// The elements in which a piece differs from an earlier version. The vectors only grow, so that a thread can
// reuse one object without allocating; the first `count` entries hold.
struct Changes {
  int width = 0;
  int64_t count = 0;
  // Row-major indices into the piece, strictly rising.
  std::vector<uint32_t> positions;
  // `width` bytes each: new bits minus old bits, as a little-endian integer that wraps. For
  // Direction::kSet, the new bits themselves.
  std::vector<std::byte> differences;
};

enum class Direction { kForward, kBackward, kSet };

// The arguments of one fingerprint, and of one copy.
struct Keyed {
  ConstView view;
  Dims origin;
  uint64_t salt;
};
struct Move {
  View to;
  ConstView from;
};

// The agent's own passes over weight bytes. Every method is thread-safe, and has finished when it returns. A
// view holds at least one element and fewer than 2^32. A device's kernels take views on that device and on
// the host, and the CPU's only the latter.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual std::string name() const = 0;
  // A device can fail. From then on, results and written views mean nothing.
  virtual absl::Status status() const { return absl::OkStatus(); }

  // The fingerprint of the box at `origin` in the canonical tensor whose name gave `salt`.
  virtual uint64_t Fingerprint(const ConstView& view, const Dims& origin, uint64_t salt) const = 0;

  // The views match in extent and width, and do not overlap. At least one is on this device.
  virtual void Copy(const View& to, const ConstView& from) const = 0;

  // These wait for a device once, and not for each view. The moves may be made in any order.
  virtual std::vector<uint64_t> FingerprintAll(std::span<const Keyed> all) const {
    std::vector<uint64_t> fingerprints;
    fingerprints.reserve(all.size());
    for (const auto& [view, origin, salt] : all) fingerprints.push_back(Fingerprint(view, origin, salt));
    return fingerprints;
  }
  virtual void CopyAll(std::span<const Move> all) const {
    for (const auto& [to, from] : all) Copy(to, from);
  }
};

// The CPU's kernels, which can also diff and patch. All SIMD targets share Copy, Equal and Patch: the C
// library picks its own instructions at run time, and scattered writes gain nothing from SIMD.
class HostKernels : public Kernels {
 public:
  // Returns how many elements differ in their bits. `changes` lists them if that is at most `limit`,
  // and is unspecified otherwise. The views have the same extent and width.
  virtual int64_t Diff(const ConstView& now, const ConstView& previous, int64_t limit,
                       Changes& changes) const = 0;

  // Whether Diff would find nothing.
  bool Equal(const ConstView& first, const ConstView& second) const;

  // Adds the differences to `view`, takes them away again, or stores them. The positions lie inside it.
  void Patch(const View& view, const Changes& changes, Direction direction) const;
};

// The fastest kernels that this CPU runs, unless others were chosen before any thread began.
const HostKernels& CpuKernels();
void UseCpuKernels(const HostKernels& kernels);

// The kernels of every SIMD target that was compiled and that this CPU runs, fastest first.
std::vector<const HostKernels*> SupportedCpuKernels();

}  // namespace weightsync::kernels

namespace weightsync {
using kernels::HostKernels;
}  // namespace weightsync
