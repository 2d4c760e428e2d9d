add_library(agent_store frame_log.cc journal.cc piece_store.cc store.cc)
target_link_libraries(agent_store PUBLIC agent_delta agent_memory agent_plan)
