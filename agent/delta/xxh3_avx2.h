#pragma once

#include <cstddef>
#include <cstdint>

namespace weightsync::delta {

// XXH3_64bits_withSeed, on an x86 CPU that has AVX2.
uint64_t Xxh3WithAvx2(const void* data, size_t bytes, uint64_t seed);

}  // namespace weightsync::delta
