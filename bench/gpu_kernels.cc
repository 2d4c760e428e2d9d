// Row G1: times the fingerprint and diff kernels beside a copy on the first GPU, and prints JSON.
// Usage: gpu_kernels MIB REPEATS

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <random>
#include <stdexcept>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "agent/kernels/cuda/lanes.h"
#include "agent/kernels/gpu.h"
#include "agent/plan/piece.h"

namespace weightsync {
namespace {

constexpr int kWidth = 2;
constexpr int64_t kColumns = 4096;
constexpr double kChangedShare = 0.015;
constexpr uint64_t kSalt = 7;
// A view holds fewer than 2^32 elements.
constexpr int kMostMib = 4096;
// Launches in one sample, so that the cost of waiting for the last is spread over them.
constexpr int kLaunches = 8;

void Require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}
void Require(const absl::Status& status) { Require(status.ok(), std::string(status.message())); }

template <typename T>
T Take(absl::StatusOr<T> result) {
  Require(result.status());
  return *std::move(result);
}

// Two versions of one bf16 matrix, and what the CPU's kernels make of them.
struct Workload {
  explicit Workload(int64_t bytes) : extent({bytes / kWidth / kColumns, kColumns}), base(Pages(bytes)) {
    std::mt19937_64 random(0);
    auto* const words = reinterpret_cast<uint64_t*>(base.get());
    std::generate_n(words, bytes / sizeof(uint64_t), random);
    now.assign(base.get(), base.get() + bytes);
    std::geometric_distribution<int64_t> gap(kChangedShare);
    for (int64_t i = gap(random); i < bytes / kWidth; i += 1 + gap(random)) now[i * kWidth] ^= std::byte{1};
    fingerprint = CpuKernels().Fingerprint(At(now.data()), {0, 0}, kSalt);
    CpuKernels().Diff(At(now.data()), At(base.get()), bytes, changes);
  }

  ConstView At(const std::byte* data, const Device* device = nullptr) const {
    return ConstView::Dense(data, kWidth, extent, device);
  }

  // Only whole pages can be pinned.
  static Bytes Pages(int64_t bytes) {
    void* const pages = std::aligned_alloc(kBlockBytes, bytes);
    Require(pages != nullptr, "there is not enough host memory.");
    return {static_cast<std::byte*>(pages), std::free};
  }

  Dims extent;
  Bytes base;
  std::vector<std::byte> now;
  uint64_t fingerprint;
  Changes changes;
};

// Each pass is checked against the CPU's result, outside the timing.
class Bench {
 public:
  Bench(const std::string& uuid, int64_t bytes, int repeats)
      : bytes_(bytes),
        repeats_(repeats),
        workload_(bytes),
        // Room for the weights. A limit above the default does not make the batches larger.
        gpu_(Take(Gpu::Open(uuid, {.memory = GpuLimits().memory + 4 * bytes}))),
        lane_(Take(cuda::Lane::Create(device_))),
        pin_(Take(device_.Pin(workload_.base.get(), bytes))),
        now_(workload_.At(Upload(workload_.now.data()), &device_)),
        base_(workload_.At(Upload(workload_.base.get()), &device_)) {}

  std::string Run() {
    Copy();
    FingerprintWhole();
    DiffWhole();
    FingerprintBlocks();
    DiffBlocks();
    return absl::StrCat(R"({"gpu": ")", device_.info().name, R"(", "changed_share": )",
                        static_cast<double>(workload_.changes.count) / now_.elements(),
                        R"(, "batch_blocks": )", batch_blocks(), R"(, "passes": {)", passes_, "}}");
  }

 private:
  void Copy() {
    std::byte* const to = Allocate(bytes_);
    TimeQueued("copy", 2 * bytes_, [&] { stream_.Copy({to, &device_}, {now_.data, &device_}, bytes_); });
    Require(Holds(to, workload_.now.data(), bytes_), "the copy differs from its source.");
  }

  void FingerprintWhole() {
    lane_->board->jobs[0] = cuda::JobOf({now_, {0, 0}, kSalt});
    TimeQueued("fingerprint", bytes_, [&] {
      cuda::QueueFingerprints(stream_, {lane_->board->jobs, 1}, lane_->jobs, lane_->sums);
    });
    Require(Holds(lane_->sums, &workload_.fingerprint, sizeof(uint64_t)), "the fingerprint is wrong.");
  }

  void DiffWhole() {
    const Changes& expected = workload_.changes;
    const cuda::Walk walk = cuda::WalkOf(now_, base_);
    const int64_t tiles = cuda::TilesOf(walk);
    std::byte* const positions = Allocate(expected.count * sizeof(uint32_t));
    std::byte* const differences = Allocate(expected.count * kWidth);
    const cuda::DiffArguments arguments{
        .walk = walk,
        .tiles = tiles,
        .masks = cuda::Address(Allocate(tiles * cuda::kTileVectors * sizeof(uint16_t))),
        .counts = cuda::Address(Allocate(tiles * sizeof(uint32_t))),
        .total = cuda::Address(lane_->total),
        .limit = expected.count,
        .positions = cuda::Address(positions),
        .differences = cuda::Address(differences)};
    TimeQueued("diff", 2 * bytes_, [&] { cuda::QueueDiff(stream_, arguments); });
    Require(Holds(lane_->total, &expected.count, sizeof(int64_t)) &&
                Holds(positions, expected.positions.data(), expected.count * sizeof(uint32_t)) &&
                Holds(differences, expected.differences.data(), expected.count * kWidth),
            "the diff is wrong.");
  }

  // As the agent works on a window: one call for the blocks in a slot.
  void FingerprintBlocks() {
    std::vector<std::vector<Keyed>> batches;
    for (const Box& block : blocks_) {
      if (batches.empty() || std::ssize(batches.back()) == batch_blocks()) batches.emplace_back();
      batches.back().push_back({now_.Sub(block), block.offset, kSalt});
    }
    uint64_t sum = 0;
    Sample("fingerprint_blocks", bytes_, 1, [&] {
      sum = 0;
      for (const std::vector<Keyed>& batch : batches) {
        for (uint64_t fingerprint : gpu_->kernels().FingerprintAll(batch)) sum += fingerprint;
      }
    });
    Require(sum == workload_.fingerprint, "the blocks' fingerprints are wrong.");
  }

  // As the agent compares with its store: one call for each block, whose base is in pinned host memory.
  void DiffBlocks() {
    const ConstView store = workload_.At(workload_.base.get());
    Changes changes;
    int64_t count = 0;
    Sample("diff_blocks", 2 * bytes_, 1, [&] {
      count = 0;
      for (const Box& block : blocks_)
        count += gpu_->kernels().Diff(now_.Sub(block), store.Sub(block), block.elements() / 2, changes);
    });
    Require(count == workload_.changes.count, "the blocks' diffs are wrong.");
  }

  int64_t batch_blocks() const { return gpu_->unit_bytes() / kBlockBytes; }

  void TimeQueued(const char* name, int64_t counted_bytes, const std::function<void()>& queue) {
    Sample(name, counted_bytes, kLaunches, [&] {
      for (int i = 0; i < kLaunches; ++i) queue();
      // Finish would nap, and a nap is not short beside a kernel.
      while (!Take(stream_.Idle())) {
      }
    });
  }

  // `work` makes `passes` passes. Its first run is the cold one, and is left out.
  void Sample(const char* name, int64_t counted_bytes, int passes, const std::function<void()>& work) {
    absl::StrAppend(&passes_, passes_.empty() ? "" : ", ", "\"", name, R"(": {"bytes": )", counted_bytes,
                    R"(, "seconds": [)");
    work();
    for (int i = 0; i < repeats_; ++i) {
      const Time start = Clock::now();
      work();
      const std::chrono::duration<double> took = Clock::now() - start;
      absl::StrAppend(&passes_, i == 0 ? "" : ", ", took.count() / passes);
    }
    passes_ += "]}";
    Require(device_.status());
  }

  std::byte* Allocate(int64_t bytes) {
    return memory_.emplace_back(Take(device_.Allocate(DeviceTag::kScratch, bytes)))->data();
  }

  std::byte* Upload(const std::byte* from) {
    std::byte* const to = Allocate(bytes_);
    stream_.Copy({to, &device_}, {from}, bytes_);
    Require(stream_.Finish());
    return to;
  }

  bool Holds(const std::byte* on_device, const void* expected, int64_t bytes) {
    std::vector<std::byte> found(bytes);
    stream_.Copy({found.data()}, {on_device, &device_}, bytes);
    Require(stream_.Finish());
    return std::memcmp(found.data(), expected, bytes) == 0;
  }

  const int64_t bytes_;
  const int repeats_;
  const Workload workload_;
  const std::vector<Box> blocks_ = Cut(Box::Whole(workload_.extent), kBlockBytes / kWidth);
  const std::shared_ptr<Gpu> gpu_;
  Device& device_ = gpu_->device();
  const std::unique_ptr<cuda::Lane> lane_;
  Stream& stream_ = *lane_->compute;
  const std::shared_ptr<const void> pin_;
  std::vector<std::shared_ptr<DeviceMemory>> memory_;
  const ConstView now_;
  const ConstView base_;
  std::string passes_;
};

void Main(int argc, char** argv) {
  int mib = 0;
  int repeats = 0;
  Require(argc == 3 && absl::SimpleAtoi(argv[1], &mib) && absl::SimpleAtoi(argv[2], &repeats) && mib > 0 &&
              mib <= kMostMib && repeats > 0,
          absl::StrCat("gpu_kernels takes a size of 1 to ", kMostMib, " MiB, and a number of repetitions."));
  const absl::StatusOr<std::vector<DeviceInfo>> devices = ListDevices();
  Require(devices.ok(), absl::StrCat("there is no GPU: ", devices.status().message()));
  Require(!devices->empty(), "there is no GPU.");
  std::puts(Bench(devices->front().uuid, int64_t{mib} << 20, repeats).Run().c_str());
}

}  // namespace
}  // namespace weightsync

int main(int argc, char** argv) {
  try {
    weightsync::Main(argc, argv);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
