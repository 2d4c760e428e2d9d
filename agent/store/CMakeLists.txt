add_library(agent_store change_log.cc frame_log.cc store.cc stored_piece.cc version_manifests.cc)
target_link_libraries(agent_store PUBLIC agent_delta agent_memory agent_plan)
