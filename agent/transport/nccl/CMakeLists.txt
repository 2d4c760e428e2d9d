add_library(agent_nccl group.cc nccl.cc nccl_link.cc)
weightsync_add_proto(agent_nccl nccl)
target_link_libraries(agent_nccl PUBLIC agent_link)
target_compile_options(agent_nccl PRIVATE ${cold_code})
