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
add_subdirectory(agent/transport)
add_subdirectory(fuzz)
add_subdirectory(simulation)

weightsync_test(common_test
  SOURCES common/backoff_test.cc common/cpus_test.cc common/loopback_test.cc
    common/spec_test.cc common/thread_test.cc common/timer_test.cc
  LIBRARIES common_grpc)
weightsync_test(plan_test
  SOURCES agent/plan/counterparts_test.cc agent/plan/piece_list_test.cc agent/plan/plan_test.cc
    agent/plan/quantized_test.cc
  LIBRARIES agent_plan)
set(device_tests agent/device/device_test.cc agent/device/nccl_test.cc agent/memory/pin_test.cc
  agent/window/conformance_test.cc agent/window/device_window_test.cc agent/window/batch_test.cc
  agent/window/message_limits_test.cc agent/window/shares_test.cc)
if(WEIGHTSYNC_CUDA)
  list(APPEND device_tests doubles/cuda_double_test.cc doubles/nccl_double_test.cc)
endif()
weightsync_test(device_test SOURCES ${device_tests} LIBRARIES agent_window executor cuda_headers test_gpu)
weightsync_test(coordinator_test
  SOURCES
    agent/coordinator/check_requests_test.cc agent/coordinator/checks_test.cc agent/coordinator/coordinator_test.cc
    agent/coordinator/decide_publish_test.cc agent/coordinator/departures_test.cc
    agent/coordinator/exclusions_test.cc agent/coordinator/fencing_test.cc agent/coordinator/plans_test.cc
    agent/coordinator/prefetch_tracker_test.cc agent/coordinator/rank_group_test.cc
    agent/coordinator/recovery_test.cc agent/coordinator/status_requests_test.cc agent/coordinator/topology_test.cc
  LIBRARIES agent_coordinator)
weightsync_test(sync_test
  SOURCES
    agent/audit/snapshot_test.cc agent/audit/verifier_test.cc agent/distribute/fetcher_test.cc
    agent/distribute/host_copy_test.cc agent/distribute/manifest_cache_test.cc agent/distribute/peer_source_test.cc
    agent/distribute/peers_test.cc agent/distribute/piece_cache_test.cc agent/distribute/relay_test.cc
    agent/distribute/subscription_test.cc agent/distribute/subscriptions_test.cc agent/memory/arena_test.cc
    agent/memory/cgroup_test.cc agent/memory/ledger_test.cc agent/node/coordinator_client_test.cc
    agent/node/fallback_reasons_test.cc agent/node/stats_test.cc agent/publish/adamw_detector_test.cc
    agent/publish/bandwidth_gauge_test.cc agent/publish/live_tensor_reader_test.cc
    agent/publish/piece_server_test.cc agent/publish/screen_test.cc agent/publish/snapshot_detector_test.cc
    agent/publish/trainer_store_test.cc agent/publish/version_writer_test.cc agent/store/change_log_test.cc
    agent/store/frame_log_test.cc agent/store/store_test.cc agent/store/stored_piece_test.cc
    agent/store/version_manifests_test.cc agent/transport/batches_test.cc agent/update/decoded_deltas_test.cc
    agent/update/engine_updater_test.cc agent/update/local_sources_test.cc agent/update/lookahead_test.cc
    agent/update/offload_cache_test.cc agent/update/offloader_test.cc agent/update/piece_table_test.cc
    agent/update/piece_writer_test.cc
  LIBRARIES agent_node executor)
# Optimising its many small tests would take far longer than running them.
target_compile_options(sync_test PRIVATE -O0)
weightsync_test(server_test SOURCES agent/server/configuration_test.cc agent/server/roles_test.cc
  LIBRARIES agent_server)
weightsync_test(operator_test SOURCES operator/loop_test.cc operator/reconcile_test.cc LIBRARIES operator_loop)
