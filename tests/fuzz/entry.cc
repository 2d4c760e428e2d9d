// libFuzzer's entry points for the Target that FUZZ_TARGET names.

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <span>

#include "tests/fuzz/target.h"

namespace {

const weightsync::fuzz::Target& chosen = weightsync::fuzz::FUZZ_TARGET;

}  // namespace

extern "C" {

// Weak, because the ordinary build compiles this file without libFuzzer.
[[gnu::weak]] size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

// --seeds=FOLDER writes the seeds there. libFuzzer passes over flags with two dashes.
int LLVMFuzzerInitialize(int* argc, char*** argv) {
  constexpr std::string_view kFlag = "--seeds=";
  for (const std::string_view argument : std::span(*argv, *argc)) {
    if (!argument.starts_with(kFlag)) continue;
    const std::filesystem::path folder = argument.substr(kFlag.size());
    std::filesystem::create_directories(folder);
    int number = 0;
    for (const std::string& seed : chosen.seeds())
      std::ofstream(folder / ("seed-" + std::to_string(++number)), std::ios::binary) << seed;
  }
  return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen.run({reinterpret_cast<const char*>(data), size});
  return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  std::minstd_rand random(seed);
  if (chosen.mutate == nullptr || random() % 4 == 0) return LLVMFuzzerMutate(data, size, max_size);
  std::string input(reinterpret_cast<const char*>(data), size);
  chosen.mutate(input, random, [](std::string& bytes) {
    constexpr size_t kGrowth = 32;
    const size_t used = bytes.size();
    bytes.resize(used + kGrowth);
    bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), used, bytes.size()));
  });
  return input.copy(reinterpret_cast<char*>(data), max_size);
}

}  // extern "C"
