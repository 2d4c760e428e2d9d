add_library(agent_plan
  copies.cc counterparts.cc cover.cc exclusion.cc format.cc layout.cc loader_plan.cc match.cc maxima.cc messages.cc
  piece.cc piece_list.cc quantized.cc quantized_names.cc replica_plan.cc samples.cc traffic.cc trainer_plan.cc)
target_link_libraries(agent_plan PUBLIC agent_tensor common PRIVATE PkgConfig::re2 PkgConfig::xxhash)
