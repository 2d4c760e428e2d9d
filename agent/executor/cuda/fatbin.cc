#include "agent/executor/cuda/table.h"

#ifdef WEIGHTSYNC_FATBIN
asm(".pushsection .rodata\n"
    ".balign 16\n"
    "weightsync_fatbin:\n"
    ".incbin \"" WEIGHTSYNC_FATBIN
    "\"\n"
    ".popsection\n");
extern "C" __attribute__((visibility("hidden"))) const char weightsync_fatbin[];
#else
constexpr const char* weightsync_fatbin = nullptr;
#endif

const void* weightsync::executor::kernel::Fatbin() { return weightsync_fatbin; }
