#include "agent/coordinator/departures.h"

#include <gmock/gmock.h>

namespace weightsync::coordinator {
namespace {

std::vector<std::string> CausesOf(const Departures& departures) {
  std::vector<std::string> causes;
  for (const Departures::Entry& entry : departures.entries()) causes.push_back(entry.cause);
  return causes;
}

TEST(Departures, TheFirstLossOfAReplicaIsTheOneThatIsKept) {
  Departures departures;
  departures.Note({"g", "r"}, false, "closed");
  departures.Note({"g", "r"}, true, "killed");
  departures.Note({"g", "r"}, true, "followed");
  EXPECT_THAT(CausesOf(departures), testing::ElementsAre("killed"));
}

TEST(Departures, ANewReplicaTakesThePlaceOfOneThatItsGroupLost) {
  Departures departures;
  departures.Note({"other", "a"}, true, "a");
  departures.Note({"g", "b"}, false, "b");
  departures.Note({"g", "c"}, true, "c");
  departures.Note({"g", "d"}, true, "d");
  departures.Forget({"g", "new"}, /*first=*/true);
  departures.Forget({"g", "new"}, /*first=*/false);
  EXPECT_THAT(CausesOf(departures), testing::ElementsAre("a", "b", "d"));
  departures.Forget({"g", "b"}, /*first=*/true);
  EXPECT_THAT(CausesOf(departures), testing::ElementsAre("a", "d"));
}

TEST(Departures, KeepsTheLatestForHalfAnHour) {
  Departures departures;
  for (int i = 0; i < 100; ++i) departures.Note({"g", std::to_string(i)}, true, std::to_string(i));
  departures.Advance(Time());
  departures.Advance(Time() + std::chrono::minutes(29));
  ASSERT_EQ(departures.entries().size(), 64);
  EXPECT_EQ(departures.entries().back().cause, "99");
  departures.Advance(Time() + std::chrono::minutes(30));
  EXPECT_TRUE(departures.entries().empty());
}

}  // namespace
}  // namespace weightsync::coordinator
