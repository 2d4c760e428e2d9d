add_library(agent_window batch.cc channel.cc device_window.cc host_window.cc message_limits.cc pump.cc shares.cc)
target_link_libraries(agent_window PUBLIC agent_gpu agent_plan)
