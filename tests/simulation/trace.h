// A schedule's output: its trace, the states that it reached, and its failure.
#pragma once

#include <string>

#include "absl/strings/str_cat.h"
#include "tests/simulation/coverage.h"

namespace weightsync::simulation {

inline bool tracing = false;
inline Coverage reached;

// Writes a line, with the time and the running process.
void Print(const std::string& text);
// Ends the program.
[[noreturn]] void Fail(const std::string& text);

template <typename... Parts>
void Note(const Parts&... parts) {
  if (tracing) Print(absl::StrCat(parts...));
}

template <typename... Parts>
void Require(bool condition, const Parts&... parts) {
  if (!condition) Fail(absl::StrCat(parts...));
}

inline void Reach(Reached state, bool condition = true) {
  if (condition) reached.set(state);
}

}  // namespace weightsync::simulation
