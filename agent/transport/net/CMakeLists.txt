add_library(agent_net channel.cc handshake.cc interfaces.cc loop_connection.cc reactor.cc socket.cc tls.cc)
target_link_libraries(agent_net PUBLIC common_grpc PRIVATE common_server OpenSSL::SSL)
target_compile_options(agent_net PRIVATE ${cold_code})
