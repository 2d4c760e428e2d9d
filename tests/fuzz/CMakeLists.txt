set(Frame_sources frame_target.cc)
set(Frame_libraries agent_delta kernel_test_support)
set(List_sources list_rig.cc list_target.cc)
set(List_libraries weightsync_rank)
set(Session_sources session_target.cc)
set(Session_libraries agent_transport)
set(Spec_sources spec_target.cc)
set(Spec_libraries common nlohmann_json::nlohmann_json)
set(Window_sources message_mutator.cc pump_rig.cc window_seeds.cc window_target.cc)
set(Window_libraries agent_audit agent_coordinator)

weightsync_test(bad_list_test SOURCES bad_list_test.cc list_rig.cc LIBRARIES weightsync_rank)

if(WEIGHTSYNC_SANITIZE MATCHES fuzzer)
  foreach(target Frame List Session Spec Window)
    string(TOLOWER fuzz-${target} program)
    add_executable(${program} entry.cc ${${target}_sources})
    target_compile_definitions(${program} PRIVATE FUZZ_TARGET=k${target})
    target_link_libraries(${program} PRIVATE ${${target}_libraries} -fsanitize=fuzzer)
  endforeach()
elseif(NOT WEIGHTSYNC_SANITIZE)
  # Keeps the targets compiling, linted and able to reach the code that they are for.
  weightsync_test(fuzz_seeds_test
    SOURCES entry.cc seeds_test.cc ${Frame_sources} ${List_sources} ${Session_sources} ${Spec_sources} ${Window_sources}
    LIBRARIES ${Frame_libraries} ${List_libraries} ${Session_libraries} ${Spec_libraries} ${Window_libraries})
  target_compile_definitions(fuzz_seeds_test PRIVATE FUZZ_TARGET=kFrame)
  target_compile_options(fuzz_seeds_test PRIVATE -O0)
endif()
