# Its threads are fibers, which only AddressSanitizer is told of.
if(WEIGHTSYNC_SANITIZE MATCHES "thread|fuzzer")
  return()
endif()

add_executable(simulate
  call_judge.cc client_double.cc client_duties_double.cc cluster.cc faults.cc fiber.cc job.cc link_judge.cc main.cc
  model.cc network_double.cc schedule.cc scheduler.cc socket_double.cc threads_double.cc trace.cc
  transport_double.cc window_double.cc world.cc)
target_link_libraries(simulate PRIVATE agent_server executor absl::flags absl::flags_parse)
# A fortified longjmp refuses to go to another stack.
target_compile_options(simulate PRIVATE ${cold_code} -U_FORTIFY_SOURCE)
# The doubles come first on the command line, so they take the place of what the libraries define.
target_link_options(simulate PRIVATE
  LINKER:--allow-multiple-definition,--wrap=poll,--wrap=recv,--wrap=sendmsg,--wrap=shutdown,--wrap=pthread_setname_np)
set_target_properties(simulate PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

if(WEIGHTSYNC_SANITIZE)
  add_test(NAME simulation COMMAND simulate --schedules=20)
else()
  add_test(NAME simulation COMMAND simulate --schedules=1000 --coverage=1)
  add_test(NAME simulation_replays COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/same_trace $<TARGET_FILE:simulate> 30)
endif()
