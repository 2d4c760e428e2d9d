# The seam. A back end needs nothing else of this folder.
add_library(agent_link buffer_pool.cc device_buffer.cc gpu_context.cc sync_context.cc)
target_link_libraries(agent_link PUBLIC agent_gpu agent_memory)

add_subdirectory(net)
add_subdirectory(nccl)
add_subdirectory(rdma)
add_subdirectory(tcp)

add_library(agent_transport
  agent_transport.cc attend.cc batches.cc chooser.cc choosing_stream.cc download.cc probe.cc receiver_session.cc sender_session.cc
  transport.cc)
weightsync_add_proto(agent_transport stream)
target_link_libraries(agent_transport PUBLIC agent_nccl agent_rdma agent_tcp agent_store common_grpc)
