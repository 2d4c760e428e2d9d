add_library(agent_gpu device_kernels.cc generation.cc gpu.cc nccl_network.cc)
target_link_libraries(agent_gpu PUBLIC agent_kernels agent_memory PRIVATE executor_kernel)
target_compile_options(agent_gpu PRIVATE ${cold_code})
