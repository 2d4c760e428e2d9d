#include <gmock/gmock.h>

#include "agent/window/channel.h"
#include "common/protocol.h"
#include "window.pb.h"

namespace weightsync::window {
namespace {

std::string JoinWithShards(int64_t count) {
  pb::ToAgent message;
  for (int64_t i = 0; i < count; ++i) message.mutable_join()->mutable_layout()->add_shards();
  return message.SerializeAsString();
}

std::string RefusalOf(const std::string& message) {
  return std::string(CheckMessageLimits(message).message());
}

TEST(MessageLimits, TakesTheMostShardsAndRefusesOneMore) {
  EXPECT_EQ(RefusalOf(JoinWithShards(kMaxShards)), "");
  EXPECT_THAT(RefusalOf(JoinWithShards(kMaxShards + 1)), testing::HasSubstr("shards; the limit is"));
}

TEST(MessageLimits, SkipsUnknownFieldsOfEachWireTypeAndRefusesAFloodOfThem) {
  // Field 1000 as a varint, as 8 bytes, as a string and as 4 bytes.
  for (const char* field : {"\xc0>\x81\x01", "\xc1>12345678", "\xc2>\x02hi", "\xc5>1234"}) {
    std::string message = JoinWithShards(kMaxShards) + field;
    EXPECT_EQ(RefusalOf(message), "");
    EXPECT_THAT(RefusalOf(message.substr(0, message.size() - 1)), testing::HasSubstr("malformed"));
    for (int64_t i = 0; i < kMaxShards; ++i) message += field;
    EXPECT_THAT(RefusalOf(message), testing::HasSubstr("unknown fields"));
  }
}

}  // namespace
}  // namespace weightsync::window
