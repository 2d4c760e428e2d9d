add_library(agent_window batch.cc channel.cc message_limits.cc pump.cc shares.cc window.cc)
target_link_libraries(agent_window PUBLIC agent_gpu agent_plan)
