add_library(agent_window channel.cc host_window.cc pump.cc)
target_link_libraries(agent_window PUBLIC agent_memory agent_plan)
