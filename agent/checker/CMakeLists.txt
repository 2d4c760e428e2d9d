add_library(agent_checker comparison.cc findings.cc inventory.cc scramble.cc snapshot.cc verifier.cc)
target_link_libraries(agent_checker PUBLIC agent_kernels agent_window)
