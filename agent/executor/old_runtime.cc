// What a new compiler's headers call, and the libstdc++ of GCC 8 lacks. exports.map keeps it inside the
// library.

#include <new>

namespace std {

// NOLINTNEXTLINE(bugprone-reserved-identifier)
void __throw_bad_array_new_length() { throw bad_array_new_length(); }

}  // namespace std
