add_library(agent_kernels cpu_kernels.cc edits.cc numbers.cc runs.cc)
target_link_libraries(agent_kernels PUBLIC agent_tensor absl::status PRIVATE hwy::hwy)
if(WEIGHTSYNC_VBMI2)
  target_compile_definitions(agent_kernels PRIVATE HWY_WANT_AVX3_DL)
endif()
# Highway compiles cpu_kernels.cc once for each target, by having it include itself.
set_target_properties(agent_kernels PROPERTIES UNITY_BUILD OFF)
