add_executable(canary canary.cc)
target_link_libraries(canary PRIVATE common_grpc)
target_compile_options(canary PRIVATE -O0)
set_target_properties(canary PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
