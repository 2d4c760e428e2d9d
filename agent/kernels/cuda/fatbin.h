#pragma once

namespace weightsync::cuda {

// kernels.cu as nvcc compiled it. Null in a build without CUDA, which opens no device.
const void* Fatbin();

}  // namespace weightsync::cuda
