add_library(agent_transport
  cargo.cc chooser.cc grpc_transport.cc nccl_link.cc nccl_receiver.cc nccl_sender.cc parcel_slices.cc seats.cc)
target_link_libraries(agent_transport PUBLIC agent_delta agent_gpu agent_plan common_grpc)
target_compile_options(agent_transport PRIVATE ${cold_code})
