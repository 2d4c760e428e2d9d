# The kernel and its table, which the agent launches too.
add_library(executor_kernel STATIC batch.cc fatbin.cc)
set_target_properties(executor_kernel PROPERTIES UNITY_BUILD OFF)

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
  DEPENDS kernel.cu blocks.cuh elements.cuh platform.cuh table.h ../cast.h ../codes.h ../list.h ../sources.h
          ../../kernels/keys.h
  VERBATIM)
set_source_files_properties(fatbin.cc PROPERTIES
  COMPILE_DEFINITIONS WEIGHTSYNC_FATBIN="${fatbin}"
  OBJECT_DEPENDS ${fatbin})

# Only headers come from CUDA. The caller has loaded the driver.
add_library(executor_cuda STATIC driver.cc gpu_executor.cc)
target_link_libraries(executor_cuda PUBLIC executor_kernel PRIVATE cuda_headers)
