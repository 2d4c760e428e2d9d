add_library(agent_coordinator
  coordinator/admission.cc coordinator/board.cc coordinator/checks.cc coordinator/coordinator.cc
  coordinator/inquiries.cc coordinator/replica.cc coordinator/roster.cc coordinator/team.cc coordinator/trainer.cc)
target_link_libraries(agent_coordinator PUBLIC agent_plan)
target_compile_options(agent_coordinator PRIVATE ${cold_code})

add_library(agent_sync
  apply.cc auditor.cc inbox.cc link.cc node.cc origin.cc rank.cc report.cc sink.cc source.cc stats.cc)
target_link_libraries(agent_sync PUBLIC agent_checker agent_coordinator agent_store)
