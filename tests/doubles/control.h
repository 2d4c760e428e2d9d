#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

// What a test tells the doubles, and what they tell it. cuda_double.h has the formats. Thread-safe.
namespace cuda_double {

// What the faults say of `subject` now, or "".
std::string FaultOf(std::string_view subject);
// Waits while the faults have this line, unless `ended`.
void Linger(std::string_view subject, std::string_view fault, const std::function<bool()>& ended = nullptr);

void Count(std::string_view counter, int64_t change);

// Ends a call, or queued work, with `result`. With a `violation`, the caller broke the contract.
struct Refusal {
  int result;
  const char* violation = nullptr;
};

inline void Require(bool holds, int result, const char* violation) {
  if (!holds) throw Refusal{result, violation};
}

// Prints and counts its violation, if it has one.
void Report(const char* library, std::string_view call, const Refusal& refusal);

}  // namespace cuda_double
