add_library(agent_tcp tcp.cc tcp_receiver.cc tcp_sender.cc)
weightsync_add_proto(agent_tcp tcp)
target_link_libraries(agent_tcp PUBLIC agent_link agent_net)
target_compile_options(agent_tcp PRIVATE ${cold_code})
