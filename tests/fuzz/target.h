#pragma once

#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <string_view>
#include <vector>

// Aborts, which is how a fuzzer learns of a wrong answer.
#define REQUIRE(condition)                                                               \
  do {                                                                                   \
    if (!(condition)) {                                                                  \
      std::fprintf(stderr, "%s:%d: %s does not hold\n", __FILE__, __LINE__, #condition); \
      std::abort();                                                                      \
    }                                                                                    \
  } while (false)

namespace weightsync::fuzz {

// Changes a few bytes, as libFuzzer sees fit.
using MutateBytes = void (*)(std::string& bytes);

struct Target {
  // Takes any bytes, and says whether the product accepted all of them.
  bool (*run)(std::string_view input);
  // Inputs that it accepts.
  std::vector<std::string> (*seeds)();
  // Optional: a change that keeps the input's structure.
  void (*mutate)(std::string& input, std::minstd_rand& random, MutateBytes mutate_bytes);
};

extern const Target kFrame;
extern const Target kList;
extern const Target kSession;
extern const Target kSpec;
extern const Target kWindow;

}  // namespace weightsync::fuzz
