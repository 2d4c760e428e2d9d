add_library(agent_transport
  batches.cc chooser.cc device_buffer.cc grpc_transport.cc nccl_link.cc nccl_receiver.cc nccl_sender.cc gpu_context.cc)
target_link_libraries(agent_transport PUBLIC agent_gpu agent_store common_grpc)
