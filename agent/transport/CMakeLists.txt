add_library(agent_transport grpc_transport.cc)
target_link_libraries(agent_transport PUBLIC common_grpc)
target_compile_options(agent_transport PRIVATE ${cold_code})
