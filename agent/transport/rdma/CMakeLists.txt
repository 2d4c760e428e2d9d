# Only libfabric's headers are needed here. The library is loaded at run time.
find_path(FABRIC_INCLUDE_DIR rdma/fabric.h REQUIRED)

add_library(agent_rdma
  devices.cc endpoints.cc libfabric.cc link_end.cc progress.cc rail.cc rdma.cc receiver.cc sender.cc)
weightsync_add_proto(agent_rdma rdma)
target_include_directories(agent_rdma SYSTEM PUBLIC ${FABRIC_INCLUDE_DIR})
target_link_libraries(agent_rdma PUBLIC agent_link ${CMAKE_DL_LIBS})
target_compile_options(agent_rdma PRIVATE ${cold_code})
