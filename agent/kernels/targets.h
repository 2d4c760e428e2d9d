// Lists one function of a file that Highway has compiled for each SIMD target.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <utility>
#include <vector>

#include "hwy/targets.h"

namespace weightsync::kernels {

template <typename Function>
struct SimdTarget {
  const char* name;
  Function* function;
};

// A target that was not compiled has a null function. The baseline runs wherever this binary does.
template <typename Function>
std::vector<SimdTarget<Function>> SupportedTargets(
    Function* baseline, std::initializer_list<std::pair<int64_t, std::type_identity_t<Function>*>> others) {
  const int64_t supported = hwy::SupportedTargets() & ~HWY_STATIC_TARGET;
  std::vector<SimdTarget<Function>> targets;
  for (const auto& [bit, function] : others) {
    if (function != nullptr && (supported & bit) != 0) targets.push_back({hwy::TargetName(bit), function});
  }
  targets.push_back({hwy::TargetName(HWY_STATIC_TARGET), baseline});
  return targets;
}

}  // namespace weightsync::kernels

// The versions of FUNCTION that this CPU runs, fastest first.
#define WEIGHTSYNC_SUPPORTED_TARGETS(FUNCTION)                                                     \
  SupportedTargets(&HWY_STATIC_DISPATCH(FUNCTION), {{HWY_AVX3_DL, HWY_CHOOSE_AVX3_DL(FUNCTION)},   \
                                                    {HWY_AVX3, HWY_CHOOSE_AVX3(FUNCTION)},         \
                                                    {HWY_AVX2, HWY_CHOOSE_AVX2(FUNCTION)},         \
                                                    {HWY_SSE4, HWY_CHOOSE_SSE4(FUNCTION)},         \
                                                    {HWY_SSSE3, HWY_CHOOSE_SSSE3(FUNCTION)},       \
                                                    {HWY_SVE2_128, HWY_CHOOSE_SVE2_128(FUNCTION)}, \
                                                    {HWY_SVE_256, HWY_CHOOSE_SVE_256(FUNCTION)},   \
                                                    {HWY_SVE2, HWY_CHOOSE_SVE2(FUNCTION)},         \
                                                    {HWY_SVE, HWY_CHOOSE_SVE(FUNCTION)},           \
                                                    {HWY_NEON, HWY_CHOOSE_NEON(FUNCTION)}})
