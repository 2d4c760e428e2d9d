# Its threads are fibers, which only AddressSanitizer is told of.
if(WEIGHTSYNC_SANITIZE MATCHES "thread|fuzzer")
  return()
endif()

add_library(client_double OBJECT
  client_double.cc engine_double.cc fiber.cc lists.cc loader_double.cc model.cc scheduler.cc socket_double.cc trace.cc
  trainer_double.cc)
target_link_libraries(client_double PUBLIC agent_tensor common executor)
# A fortified longjmp refuses to go to another stack.
target_compile_options(client_double PRIVATE ${cold_code} -U_FORTIFY_SOURCE)

weightsync_test(conversations_test SOURCES conversations_test.cc LIBRARIES client_double)
target_compile_definitions(conversations_test
  PRIVATE WEIGHTSYNC_CONVERSATIONS="${CMAKE_CURRENT_SOURCE_DIR}/conversations.txt")

add_executable(simulate
  call_judge.cc cluster.cc coordinator_judge.cc engine_judge.cc faults.cc job.cc main.cc network_double.cc schedule.cc
  threads_double.cc trainer_judge.cc transport_double.cc window_double.cc worker.cc world.cc)
target_link_libraries(simulate PRIVATE client_double agent_server absl::flags absl::flags_parse)
target_compile_options(simulate PRIVATE ${cold_code})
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
