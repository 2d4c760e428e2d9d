if(NOT WEIGHTSYNC_CUDA)
  add_library(executor_cuda STATIC absent.cc)
  return()
endif()

# A newer GPU compiles the PTX when it loads the kernel.
set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernel.fatbin)
add_custom_command(
  OUTPUT ${fatbin}
  COMMAND ${NVCC} -std=c++20 --expt-relaxed-constexpr -Werror all-warnings -I ${PROJECT_SOURCE_DIR}
          -gencode arch=compute_80,code=[sm_80,compute_80] -gencode arch=compute_90,code=sm_90
          -gencode arch=compute_100,code=sm_100 -fatbin -o ${fatbin} ${CMAKE_CURRENT_SOURCE_DIR}/kernel.cu
  DEPENDS kernel.cu platform.cuh table.h ../cast.h ../list.h
          ../../kernels/cuda/lane_of.cuh ../../kernels/cuda/platform.cuh ../../kernels/keys.h
  VERBATIM)

# Only headers come from CUDA. The caller has loaded the driver.
add_library(executor_cuda STATIC batch.cc driver.cc gpu_executor.cc identity.cc memory_map.cc)
target_link_libraries(executor_cuda PRIVATE cuda_headers)
set_source_files_properties(gpu_executor.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_DEFINITIONS WEIGHTSYNC_RANK_FATBIN="${fatbin}"
  OBJECT_DEPENDS ${fatbin})
