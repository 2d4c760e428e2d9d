add_library(agent_audit auditor.cc comparison.cc engine.cc inventory.cc snapshot.cc)
target_link_libraries(agent_audit PUBLIC agent_window)
