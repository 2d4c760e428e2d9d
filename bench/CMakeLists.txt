add_executable(plan EXCLUDE_FROM_ALL plan.cc plan_model.cc)
target_link_libraries(plan PRIVATE agent_coordinator CLI11::CLI11)
target_compile_options(plan PRIVATE ${cold_code})
set_target_properties(plan PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
