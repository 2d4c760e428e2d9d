add_library(agent_delta frame.cc golomb.cc sparse.cc values.cc)
target_link_libraries(agent_delta PUBLIC agent_kernels absl::statusor
                      PRIVATE absl::strings PkgConfig::xxhash PkgConfig::zstd)

# Debian's xxHash is built for SSE2 alone, at which a checksum costs more than sending the frame.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(agent_delta PRIVATE xxh3_avx2.cc)
  set_source_files_properties(xxh3_avx2.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -mavx2)
endif()
