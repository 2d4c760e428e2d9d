#include <gtest/gtest.h>

#include "tests/fuzz/target.h"

namespace weightsync::fuzz {
namespace {

// A seed that the product has come to refuse would leave its fuzzer at the first check.
TEST(FuzzTargets, AcceptEachSeedAndRefuseItCutShort) {
  for (const Target* target : {&kFrame, &kList, &kSession, &kSpec, &kWindow}) {
    const std::vector<std::string> seeds = target->seeds();
    ASSERT_FALSE(seeds.empty());
    for (const std::string& seed : seeds) {
      EXPECT_TRUE(target->run(seed)) << testing::PrintToString(seed);
      EXPECT_FALSE(target->run(seed.substr(0, seed.size() - 1))) << testing::PrintToString(seed);
    }
  }
}

}  // namespace
}  // namespace weightsync::fuzz
