#include "agent/store/change_log.h"

#include "tests/agent/model.h"

namespace weightsync::store {
namespace {

// What a reader gets next, without waiting.
std::string Next(const ChangeLog& log, ChangeLog::Cursor& cursor) {
  const std::optional<ChangeLog::News> news = log.Read(cursor, Clock::now());
  if (!news) return "nothing";
  std::string text = absl::StrCat(news->version, ":");
  for (const uint64_t piece : news->pieces) absl::StrAppend(&text, " ", piece);
  return text + (news->closed ? " closed" : "");
}

void Note(ChangeLog& log, uint64_t version, const std::vector<uint64_t>& pieces) {
  log.Record(version, pieces);
}

TEST(ChangeLog, AReaderGetsEachChangeOnceAndAVersionOnlyAfterTheLastHasClosed) {
  ChangeLog log;
  ChangeLog::Cursor cursor{1};
  Note(log, 1, {10, 11});
  EXPECT_EQ(Next(log, cursor), "1: 10 11");
  Note(log, 2, {20});
  EXPECT_EQ(Next(log, cursor), "nothing");
  Note(log, 1, {12});
  log.CloseThrough(1);
  Note(log, 1, {13});
  EXPECT_EQ(Next(log, cursor), "1: 12 closed");
  EXPECT_EQ(Next(log, cursor), "2: 20");
  log.CloseThrough(4);
  EXPECT_EQ(Next(log, cursor), "2: closed");
  EXPECT_EQ(Next(log, cursor), "4: closed");
  EXPECT_EQ(Next(log, cursor), "nothing");
}

TEST(ChangeLog, ASlowReaderSkipsVersionsAndARewoundVersionBeginsAgain) {
  ChangeLog log;
  for (uint64_t version = 1; version <= 20; ++version) Note(log, version, {version});
  log.CloseThrough(20);
  ChangeLog::Cursor cursor{1};
  EXPECT_EQ(Next(log, cursor), "16: 16 closed");
  log.Rewind(17);
  Note(log, 17, {99});
  EXPECT_EQ(Next(log, cursor), "17: 99");
}

}  // namespace
}  // namespace weightsync::store
