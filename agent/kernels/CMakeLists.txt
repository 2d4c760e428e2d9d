add_library(agent_kernels cpu_kernels.cc edits.cc numbers.cc patch.cc runs.cc)
target_link_libraries(agent_kernels PUBLIC agent_tensor absl::status PRIVATE hwy::hwy)
if(WEIGHTSYNC_VBMI2)
  target_compile_definitions(agent_kernels PRIVATE HWY_WANT_AVX3_DL)
endif()
# Highway compiles cpu_kernels.cc once for each target, by having it include itself.
set_target_properties(agent_kernels PROPERTIES UNITY_BUILD OFF)

add_library(agent_fatbin cuda/fatbin.cc)
set_target_properties(agent_fatbin PROPERTIES UNITY_BUILD OFF)
add_library(agent_gpu cuda/device_kernels.cc cuda/lanes.cc cuda/launch.cc gpu.cc)
target_link_libraries(agent_gpu PUBLIC agent_kernels agent_memory PRIVATE agent_fatbin)
target_compile_options(agent_gpu PRIVATE ${cold_code})
if(WEIGHTSYNC_CUDA)
  # A newer GPU compiles the PTX when it loads the kernels.
  set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
  add_custom_command(
    OUTPUT ${fatbin}
    COMMAND ${NVCC} -std=c++20 --expt-relaxed-constexpr -Werror all-warnings -lineinfo -I ${PROJECT_SOURCE_DIR}
            -gencode arch=compute_80,code=[sm_80,compute_80] -gencode arch=compute_90,code=sm_90
            -gencode arch=compute_100,code=sm_100 -fatbin -o ${fatbin} ${CMAKE_CURRENT_SOURCE_DIR}/cuda/kernels.cu
    DEPENDS cuda/kernels.cu cuda/arguments.h cuda/lane_of.cuh cuda/platform.cuh keys.h
    VERBATIM)
  target_compile_definitions(agent_fatbin PRIVATE WEIGHTSYNC_FATBIN="${fatbin}")
  set_source_files_properties(cuda/fatbin.cc PROPERTIES OBJECT_DEPENDS ${fatbin})
endif()
