add_library(agent_coordinator
  coordinator/admission.cc coordinator/board.cc coordinator/checks.cc coordinator/coordinator.cc
  coordinator/departures.cc coordinator/exclusions.cc
  coordinator/inquiries.cc coordinator/polls.cc coordinator/recovery.cc coordinator/relays.cc coordinator/replica.cc
  coordinator/roster.cc coordinator/source_plans.cc coordinator/staging.cc coordinator/succession.cc
  coordinator/team.cc coordinator/trainer.cc)
target_link_libraries(agent_coordinator PUBLIC agent_plan)
target_compile_options(agent_coordinator PRIVATE ${cold_code})

add_library(agent_sync
  apply.cc attachment.cc auditor.cc base.cc block_writer.cc borrowing.cc decoded_deltas.cc depot.cc
  feed.cc fetch.cc history.cc inbox.cc link.cc
  link_gauge.cc live_copy.cc lookahead.cc marked_writer.cc node.cc publication.cc
  offloader.cc origin.cc parcels.cc rank.cc rank_engine.cc rank_trainer.cc receipt.cc relay.cc report.cc screen.cc
  sink.cc sink_loading.cc sink_writing.cc source.cc source_keeping.cc stats.cc vigil.cc visit.cc ways.cc)
target_link_libraries(agent_sync PUBLIC agent_checker agent_coordinator agent_store agent_transport)
