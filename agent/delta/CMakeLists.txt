add_library(agent_delta frame.cc golomb.cc sparse.cc values.cc)
target_link_libraries(agent_delta PUBLIC agent_kernels absl::statusor
                      PRIVATE absl::strings PkgConfig::xxhash PkgConfig::zstd)

# Some builds of xxHash pick AVX2 or AVX-512 at run time, through entry points of their own.
include(CheckSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES PkgConfig::xxhash)
check_symbol_exists(H3_64bits_withSeed_dispatch xxh_x86dispatch.h WEIGHTSYNC_XXHASH_DISPATCH)
if(WEIGHTSYNC_XXHASH_DISPATCH)
  target_compile_definitions(agent_delta PRIVATE WEIGHTSYNC_XXHASH_DISPATCH)
endif()
