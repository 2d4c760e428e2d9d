add_library(agent_publish
  adamw_detector.cc bandwidth_gauge.cc live_tensor_reader.cc piece_server.cc publication.cc quantized_shards.cc screen.cc
  snapshot_detector.cc trainer_rank.cc trainer_store.cc version_writer.cc)
target_link_libraries(agent_publish PUBLIC agent_coordinator agent_transport agent_window)
