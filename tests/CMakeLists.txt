find_package(GTest REQUIRED)

# weightsync_test(NAME SOURCES files... LIBRARIES targets...)
function(weightsync_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES} GTest::gmock GTest::gtest_main)
  target_compile_options(${name} PRIVATE ${cold_code})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_subdirectory(doubles)
add_subdirectory(agent/executor)
add_subdirectory(agent/kernels)
add_subdirectory(fuzz)
add_subdirectory(simulation)

weightsync_test(common_test
  SOURCES common/backoff_test.cc common/cpus_test.cc common/loopback_test.cc common/spec_test.cc
    common/thread_test.cc common/timer_test.cc
  LIBRARIES common_grpc)
weightsync_test(plan_test SOURCES agent/plan/plan_test.cc LIBRARIES agent_plan)
set(device_tests agent/device/device_test.cc agent/device/nccl_test.cc agent/memory/pin_test.cc
  agent/window/conformance_test.cc agent/window/device_window_test.cc agent/window/batch_test.cc
  agent/window/message_limits_test.cc agent/window/shares_test.cc)
if(WEIGHTSYNC_CUDA)
  list(APPEND device_tests doubles/cuda_double_test.cc doubles/nccl_double_test.cc)
endif()
weightsync_test(device_test SOURCES ${device_tests} LIBRARIES agent_window executor cuda_headers test_gpu)
weightsync_test(sync_test
  SOURCES agent/sync/coordinator_test.cc agent/sync/inbox_test.cc agent/sync/recovery_test.cc agent/sync/relays_test.cc
    agent/sync/link_gauge_test.cc agent/sync/lookahead_test.cc agent/sync/parcels_test.cc agent/memory/arena_test.cc
    agent/memory/cgroup_test.cc agent/memory/ledger_test.cc
  LIBRARIES agent_sync)
weightsync_test(server_test SOURCES agent/server/configuration_test.cc agent/server/parcel_slices_test.cc
  agent/server/roles_test.cc
  LIBRARIES agent_server)
weightsync_test(operator_test SOURCES operator/loop_test.cc operator/reconcile_test.cc LIBRARIES operator_loop)
