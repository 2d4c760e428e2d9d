#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "agent/gpu/gpu.h"

// A test that links this uses the real driver if WEIGHTSYNC_TEST_GPU=1, and the doubles otherwise. On the
// doubles, a test fails if it causes a violation that it did not expect, and its faults end with it.

// Each skips the test, from its body or from SetUp.
#define SKIP_WITHOUT_GPUS(count) \
  if (const std::string lack = ::weightsync::LackOfGpus(count); !lack.empty()) GTEST_SKIP() << lack
#define SKIP_WITHOUT_DOUBLES() \
  if (!::weightsync::OnDoubles()) GTEST_SKIP() << "It needs the test doubles."

namespace weightsync {

bool OnDoubles();
// Why there are not that many, or "". The doubles have four.
std::string LackOfGpus(int count);

std::string TestGpuUuid(int index = 0);
// A new Gpu each time. Its context stays until the process ends, as a real one is slow to make.
std::shared_ptr<Gpu> OpenTestGpu(int index = 0, const gpu::GpuLimits& limits = {},
                                 const gpu::GpuSupport& support = {});

// These have finished when they return. With no device, the place is on the host.
void WriteBytes(Device* device, std::byte* to, std::span<const std::byte> bytes);
std::vector<std::byte> ReadBytes(Device* device, const std::byte* from, int64_t bytes);
std::vector<std::byte> RandomBytes(int64_t bytes, uint64_t seed);

// Only on the doubles. cuda_double.h lists the faults and the counters.

// Replaces all the faults, one on each line.
void SetFaults(const std::string& faults);
int64_t DoubleCount(const char* counter);
// How many violations there have been since the last call. They no longer fail the test.
int64_t TakeViolations();

}  // namespace weightsync
