add_library(kernel_test_support STATIC reference.cc test_tensor.cc)
target_link_libraries(kernel_test_support PUBLIC agent_kernels)

weightsync_test(kernels_test
  SOURCES conformance_test.cc device_kernels_test.cc fingerprint_test.cc placed_kernels.cc
  LIBRARIES kernel_test_support test_gpu)
weightsync_test(frame_test
  SOURCES edits_test.cc frame_test.cc malformed_frame_test.cc
  LIBRARIES kernel_test_support agent_delta PkgConfig::xxhash)

find_package(benchmark REQUIRED)
add_executable(kernel_bench kernel_bench.cc)
target_link_libraries(kernel_bench PRIVATE kernel_test_support agent_delta benchmark::benchmark)
set_target_properties(kernel_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
