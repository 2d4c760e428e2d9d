# The rank library. It links neither torch, gRPC nor protobuf.
add_subdirectory(cuda)

add_library(executor STATIC arranged_box.cc box_copy.cc cpu_executor.cc parser.cc runner.cc)
target_link_libraries(executor PUBLIC executor_cuda agent_kernels PRIVATE hwy::hwy)
# Highway compiles cpu_executor.cc once for each target, by having it include itself.
set_source_files_properties(cpu_executor.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(weightsync_rank SHARED old_runtime.cc pattern.cc weightsync_rank.cc)
target_link_libraries(weightsync_rank PRIVATE executor)
set_source_files_properties(old_runtime.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
foreach(part executor executor_cuda executor_kernel agent_kernels agent_tensor)
  set_target_properties(${part} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  # The linker can then drop what the library never calls, and with it the need for Abseil.
  target_compile_options(${part} PRIVATE -ffunction-sections -fdata-sections -fno-semantic-interposition)
endforeach()
include(${PROJECT_SOURCE_DIR}/cmake/RankLibrary.cmake)
