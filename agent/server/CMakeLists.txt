add_library(agent_server
  configuration.cc configure.cc coordinator_host.cc doctor.cc dry_run.cc gpu_registry.cc network_doctor.cc
  peer_server.cc rank_server.cc roles.cc saved_state.cc self_test.cc serve.cc session.cc syncs.cc token_reviewer.cc)
target_link_libraries(agent_server PUBLIC agent_node common_server)
target_compile_options(agent_server PRIVATE ${cold_code})

add_executable(weightsync-agent main.cc)
target_compile_options(weightsync-agent PRIVATE -O0)
target_link_libraries(weightsync-agent PRIVATE agent_server CLI11::CLI11)

# weightsync.local() finds the agent inside the Python package.
include(${PROJECT_SOURCE_DIR}/cmake/Bundle.cmake)
if(serves_checkout)
  set(package_bin ${PROJECT_SOURCE_DIR}/client/weightsync/bin)
  file(MAKE_DIRECTORY ${package_bin})
  file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/weightsync-agent ${package_bin}/weightsync-agent SYMBOLIC)
endif()
