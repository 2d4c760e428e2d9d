#pragma once

#include <memory>

#include "agent/gpu/gpu.h"

namespace weightsync::kernels {

// Where a device's kernels find a view. A step past either end of an allocation is a fault.
enum class Site { kHost, kStartOfAllocation, kEndOfAllocation, kAlignedAsOnHost };

// Of a kernel's first view and its second.
struct Placement {
  const char* name = "";
  Site first = Site::kHost;
  Site second = Site::kHost;
};

inline constexpr Placement kPlacements[] = {
    {"Aligned", Site::kStartOfAllocation, Site::kStartOfAllocation},
    {"AtTheEnd", Site::kEndOfAllocation, Site::kEndOfAllocation},
    {"DeviceAndHost", Site::kAlignedAsOnHost, Site::kHost},
    {"HostAndDevice", Site::kHost, Site::kAlignedAsOnHost},
    {"OnTheHost", Site::kHost, Site::kHost},
};

// Kernels that take views on the host, of up to 8 MiB. They put each at its site, padding included, run the
// GPU's kernel, and bring back what it may have written. Not thread-safe.
std::unique_ptr<Kernels> PlaceViews(std::shared_ptr<Gpu> gpu, const Placement& placement);

}  // namespace weightsync::kernels
