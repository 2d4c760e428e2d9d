add_library(agent_update
  decoded_deltas.cc engine_rank.cc engine_updater.cc local_sources.cc lookahead.cc offloader.cc piece_table.cc
  piece_writer.cc rank_digest.cc update_report.cc write_steps.cc)
target_link_libraries(agent_update PUBLIC agent_audit agent_distribute)
