add_library(agent_tensor box.cc)
target_link_libraries(agent_tensor PUBLIC absl::inlined_vector absl::strings absl::hash absl::statusor)
