# An object library, as nothing refers to the tests in it. It and the CPU's test need neither CUDA nor protobuf.
add_library(executor_conformance OBJECT conformance_test.cc reference.cc scenario.cc)
target_link_libraries(executor_conformance PUBLIC GTest::gmock)
# The reference visits every element, so it is optimised under the sanitizers too.
target_compile_options(executor_conformance PRIVATE -O1)

weightsync_test(cpu_executor_test SOURCES cpu_executor_test.cc LIBRARIES executor_conformance executor)
if(WEIGHTSYNC_CUDA)
  weightsync_test(gpu_executor_test
    SOURCES gpu_executor_test.cc gpu_rig.cc
    LIBRARIES executor_conformance executor_cuda cuda_headers test_gpu ${CMAKE_DL_LIBS})
endif()
