add_library(agent_window channel.cc device_window.cc host_window.cc pump.cc step.cc weigh.cc)
target_link_libraries(agent_window PUBLIC agent_gpu agent_plan)
