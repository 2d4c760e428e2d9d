// The only file that is compiled for AVX2, so it includes nothing that another might share.

#include "agent/delta/xxh3_avx2.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace weightsync::delta {

uint64_t Xxh3WithAvx2(const void* data, size_t bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(data, bytes, seed);
}

}  // namespace weightsync::delta
