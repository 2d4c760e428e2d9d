add_library(agent_memory arena.cc cgroup.cc ledger.cc)
target_link_libraries(agent_memory PUBLIC agent_device)
