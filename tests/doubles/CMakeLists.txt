add_library(test_gpu STATIC test_gpu.cc)
target_link_libraries(test_gpu PUBLIC agent_gpu GTest::gtest PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(test_gpu PRIVATE ${cold_code})

add_custom_target(doubles)
if(NOT WEIGHTSYNC_CUDA)
  return()
endif()

add_library(cuda_double SHARED
  control.cc cpu_launch.cc cuda_context.cc cuda_copy.cc cuda_host.cc cuda_memory.cc cuda_module.cc cuda_stream.cc)
add_library(nccl_double SHARED nccl_double.cc nccl_mesh.cc)
target_link_libraries(nccl_double PRIVATE cuda_double)
foreach(double cuda_double nccl_double)
  target_link_libraries(${double} PRIVATE cuda_headers)
  target_compile_options(${double} PRIVATE ${cold_code})
  set_target_properties(${double} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/doubles)
endforeach()
# The kernels touch every byte of a test's weights, and platform.h checks their addresses better than ASan could.
set_source_files_properties(cpu_launch.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-O3;-fno-sanitize=address,alignment,null,pointer-overflow,object-size;-Wno-unknown-pragmas")

add_dependencies(doubles cuda_double nccl_double)
add_dependencies(test_gpu doubles)
target_compile_definitions(test_gpu PRIVATE WEIGHTSYNC_DOUBLES="${PROJECT_BINARY_DIR}/doubles")
