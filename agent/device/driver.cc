#include "agent/device/driver.h"

namespace weightsync {

const Driver& Driver::Get() {
  static const Driver* const driver = [] {
    auto* made = new Driver;  // Never destroyed: threads may outlive main.
    made->status = made->library.status();
    const CUresult result = made->status.ok() ? made->cuInit(0) : CUDA_SUCCESS;
    made->status.Update(made->Explain("cuInit", result));
    made->broken = !made->status.ok() && made->library.found() && result != CUDA_ERROR_NO_DEVICE &&
                   result != CUDA_ERROR_STUB_LIBRARY;
    return made;
  }();
  return *driver;
}

absl::Status Driver::Explain(const char* call, CUresult result) const {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* name = nullptr;
  const char* text = nullptr;
  if (cuGetErrorName(result, &name) != CUDA_SUCCESS || cuGetErrorString(result, &text) != CUDA_SUCCESS)
    return Unavailable(call, " failed with error ", static_cast<int>(result), ".");
  return Unavailable(call, " failed with ", name, " (", text, ").");
}

}  // namespace weightsync
