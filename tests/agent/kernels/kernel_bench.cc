// The passes of one update over bf16 pieces, on one core. A benchmark's arguments are the piece's rows and
// columns, and the columns of the block that it lies in.

#include <benchmark/benchmark.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "agent/delta/frame.h"
#include "agent/kernels/kernels.h"
#include "tests/agent/kernels/adamw_step.h"

namespace weightsync::kernels {
namespace {

struct Workload {
  explicit Workload(const benchmark::State& state)
      : block{state.range(0), state.range(2)},
        piece{{0, 0}, {state.range(0), state.range(1)}},
        step(Product(block), random) {
    CpuKernels().Diff(now(), In(step.before).AsConst(), piece.elements(), changes);
  }

  View In(std::vector<uint16_t>& weights) const { return ViewOf(weights, block).Sub(piece); }
  ConstView now() { return In(step.after).AsConst(); }
  std::string Encode() const { return delta::EncodeSparse({}, piece.elements(), changes).value_or(""); }

  void ReportBytes(benchmark::State& state) const {
    state.SetBytesProcessed(state.iterations() * piece.elements() * 2);
  }
  void ReportChanges(benchmark::State& state) const {
    const double count = changes.count;
    state.counters["changed"] = count / piece.elements();
    state.counters["bytes/change"] = Encode().size() / count;
    state.counters["time/change"] = {
        count, benchmark::Counter::kIsIterationInvariantRate | benchmark::Counter::kInvert};
  }

  Random random{1};
  Dims block;
  Box piece;
  AdamWStep step;
  Changes changes;
};

void Fingerprint(benchmark::State& state) {
  Workload work(state);
  const ConstView now = work.now();
  while (state.KeepRunning()) benchmark::DoNotOptimize(CpuKernels().Fingerprint(now, work.piece.offset, 1));
  work.ReportBytes(state);
}

// The bases together are far larger than the caches. Each has its changes in other places, or the branch
// predictor would learn them.
void DiffAgainstDram(benchmark::State& state) {
  constexpr size_t kStoreBytes = 192 << 20;
  Workload work(state);
  const std::unique_ptr<void, decltype(&std::free)> store(std::aligned_alloc(2 << 20, kStoreBytes),
                                                          &std::free);
  madvise(store.get(), kStoreBytes, MADV_HUGEPAGE);
  std::vector<View> bases;
  for (size_t at = 0; at < kStoreBytes; at += Product(work.block) * 2) {
    bases.push_back(View::Dense(static_cast<std::byte*>(store.get()) + at, 2, work.block).Sub(work.piece));
    CpuKernels().Copy(bases.back(), work.now());
    Changes moved = work.changes;
    for (uint32_t& position : moved.positions)
      position = (position + 977 * bases.size()) % work.piece.elements();
    std::sort(moved.positions.begin(), moved.positions.begin() + moved.count);
    CpuKernels().Patch(bases.back(), moved, Direction::kBackward);
  }

  const ConstView now = work.now();
  for (size_t i = 0; state.KeepRunning(); ++i) {
    CpuKernels().Diff(now, bases[i % bases.size()].AsConst(), now.elements(), work.changes);
  }
  work.ReportBytes(state);
}

void Patch(benchmark::State& state) {
  Workload work(state);
  const View base = work.In(work.step.before);
  while (state.KeepRunning()) CpuKernels().Patch(base, work.changes, Direction::kForward);
  work.ReportChanges(state);
}

void EncodeSparseFrame(benchmark::State& state) {
  const Workload work(state);
  while (state.KeepRunning()) benchmark::DoNotOptimize(work.Encode());
  work.ReportChanges(state);
}

void CheckAndDecodeSparseFrame(benchmark::State& state) {
  Workload work(state);
  const std::string frame = work.Encode();
  while (state.KeepRunning())
    benchmark::DoNotOptimize(delta::DecodeSparse(delta::CheckFrame(frame).value(), frame, work.changes));
  work.ReportChanges(state);
}

void EncodeWholeFrame(benchmark::State& state) {
  Workload work(state);
  while (state.KeepRunning()) benchmark::DoNotOptimize(delta::EncodeWhole({}, work.now()));
  work.ReportBytes(state);
}

void CheckWholeFrame(benchmark::State& state) {
  Workload work(state);
  const std::string frame = delta::EncodeWhole({}, work.now());
  while (state.KeepRunning()) benchmark::DoNotOptimize(delta::CheckFrame(frame));
  work.ReportBytes(state);
}

void Matrices(benchmark::internal::Benchmark* benchmark) {
  benchmark->Args({256, 2048, 2048})->Args({512, 512, 1024});
}

void OddShapes(benchmark::internal::Benchmark* benchmark) {
  benchmark->Args({1, 1 << 19, 1 << 19})->Args({1 << 14, 32, 32})->Args({1 << 17, 4, 4});
}

BENCHMARK(Fingerprint)->Apply(Matrices)->Apply(OddShapes);
BENCHMARK(DiffAgainstDram)->Apply(Matrices)->Args({128, 2048, 4096})->Iterations(2000);
BENCHMARK(Patch)->Apply(Matrices);
BENCHMARK(EncodeSparseFrame)->Apply(Matrices);
BENCHMARK(CheckAndDecodeSparseFrame)->Apply(Matrices);
BENCHMARK(EncodeWholeFrame)->Apply(Matrices);
BENCHMARK(CheckWholeFrame)->Apply(Matrices);

}  // namespace
}  // namespace weightsync::kernels

BENCHMARK_MAIN();
