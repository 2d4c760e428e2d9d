# The rank library. It links neither torch, gRPC nor protobuf.
add_subdirectory(cuda)

add_library(executor STATIC box_copy.cc cpu_executor.cc parser.cc runner.cc)
target_link_libraries(executor PUBLIC executor_cuda agent_kernels PRIVATE hwy::hwy)
# Highway compiles cpu_executor.cc once for each target, by having it include itself.
set_source_files_properties(cpu_executor.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(weightsync_rank SHARED pattern.cc weightsync_rank.cc)
target_link_libraries(weightsync_rank PRIVATE executor)
set_target_properties(executor executor_cuda agent_kernels agent_tensor PROPERTIES POSITION_INDEPENDENT_CODE ON)
set_target_properties(weightsync_rank PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
