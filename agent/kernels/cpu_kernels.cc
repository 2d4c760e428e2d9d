// Highway compiles this file once for each SIMD target, in a namespace of the target's own.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "agent/kernels/cpu_kernels.cc"
#include "hwy/foreach_target.h"

// These come after foreach_target.h, so that each target includes them anew.
#include "agent/kernels/diff-inl.h"
#include "agent/kernels/fingerprint-inl.h"
#include "agent/kernels/kernels.h"
#include "agent/kernels/runs.h"
#include "agent/kernels/targets.h"
#include "hwy/highway.h"

// This class is compiled for the baseline CPU. Only the templates it calls use the target's instructions.
namespace weightsync::kernels::HWY_NAMESPACE {
namespace {

class TargetKernels final : public HostKernels {
 public:
  std::string name() const override { return hwy::TargetName(HWY_TARGET); }

  uint64_t Fingerprint(const ConstView& view, const Dims& origin, uint64_t salt) const override {
    return WithElementType(view.width,
                           [&]<typename T>(T) { return Fingerprinter<T>(view, origin, salt).Sum(); });
  }

  int64_t Diff(const ConstView& now, const ConstView& previous, int64_t limit,
               Changes& changes) const override {
    return WithElementType(now.width,
                           [&]<typename T>(T) { return DiffElements<T>(now, previous, limit, changes); });
  }

  void Copy(const View& to, const ConstView& from) const override { CopyRuns(to, from); }
};

const HostKernels* Instance() {
  static const auto* const kernels = new TargetKernels;  // Never destroyed: threads may outlive main.
  return kernels;
}

}  // namespace
}  // namespace weightsync::kernels::HWY_NAMESPACE

#if HWY_ONCE
namespace weightsync::kernels {

std::vector<const HostKernels*> SupportedCpuKernels() {
  std::vector<const HostKernels*> kernels;
  for (const auto& target : WEIGHTSYNC_SUPPORTED_TARGETS(Instance)) kernels.push_back(target.function());
  return kernels;
}

namespace {

const HostKernels*& Chosen() {
  static const HostKernels* chosen = SupportedCpuKernels().front();
  return chosen;
}

}  // namespace

const HostKernels& CpuKernels() { return *Chosen(); }

void UseCpuKernels(const HostKernels& kernels) { Chosen() = &kernels; }

}  // namespace weightsync::kernels
#endif
