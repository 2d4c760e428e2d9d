add_library(agent_coordinator
  admission.cc check_requests.cc checks.cc coordinator.cc decide_publish.cc departures.cc exclusions.cc fencing.cc
  plans.cc prefetch_tracker.cc rank_group.cc recovery.cc replica.cc roster.cc status_requests.cc topology.cc trainer.cc)
target_link_libraries(agent_coordinator PUBLIC agent_plan)
target_compile_options(agent_coordinator PRIVATE ${cold_code})
