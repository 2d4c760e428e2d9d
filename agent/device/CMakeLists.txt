# Only headers come from CUDA and NCCL. Their libraries are loaded at run time.
if(WEIGHTSYNC_CUDA)
  add_library(agent_device cuda_device.cc nccl.cc watchdog.cc)
else()
  add_library(agent_device absent.cc watchdog.cc)
endif()
target_link_libraries(agent_device PUBLIC common PRIVATE cuda_headers ${CMAKE_DL_LIBS})
target_compile_options(agent_device PRIVATE ${cold_code})
