add_library(agent_plan
  cover.cc layout.cc load.cc loader_plan.cc match.cc messages.cc piece.cc replica_plan.cc traffic.cc trainer_plan.cc)
target_link_libraries(agent_plan PUBLIC agent_tensor common PRIVATE PkgConfig::xxhash)
