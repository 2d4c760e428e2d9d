# rdma_test.cc and nccl_test.cc have what is particular to those back ends.
weightsync_test(transport_test
  SOURCES conformance_test.cc nccl_test.cc rdma_test.cc tcp_test.cc
  LIBRARIES agent_transport test_gpu)
target_compile_options(transport_test PRIVATE -O0)
