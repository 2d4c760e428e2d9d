add_library(agent_node coordinator_client.cc gpu_attachment.cc node.cc rank.cc stats.cc)
target_link_libraries(agent_node PUBLIC agent_update)
target_compile_options(agent_node PRIVATE ${cold_code})
