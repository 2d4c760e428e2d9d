// What a new compiler's headers use, and glibc 2.28 or the libstdc++ of GCC 8 lacks. exports.map keeps it
// inside the library.

#include <new>

// NOLINTBEGIN(bugprone-reserved-identifier)

extern "C" {
// Reference counts are then always atomic.
char __libc_single_threaded = 0;
}

namespace std {
void __throw_bad_array_new_length() { throw bad_array_new_length(); }
}  // namespace std

// NOLINTEND(bugprone-reserved-identifier)
