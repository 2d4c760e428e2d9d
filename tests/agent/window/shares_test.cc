#include "agent/window/shares.h"

#include <gmock/gmock.h>
#include <sys/socket.h>

namespace weightsync::window {
namespace {

class SharesTest : public testing::Test {
 protected:
  Descriptor Connect() {
    int ends[2];
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    rank_ = Descriptor(ends[0]);
    return Descriptor(ends[1]);
  }

  // The next message to the rank, which is empty if there is none.
  pb::ToRank Told() const {
    uint32_t length = 0;
    pb::ToRank message;
    if (read(rank_.get(), &length, sizeof(length)) < 0) return message;
    std::string bytes(length, '\0');
    EXPECT_EQ(read(rank_.get(), bytes.data(), length), length);
    EXPECT_TRUE(message.ParseFromString(bytes));
    return message;
  }

  memory::Ledger ledger_{int64_t{64} << 20};
  Bytes arena_ =
      memory::MapArena({ledger_, "sync"}, Tag::kWindow, "owner", 1 << 20, memory::Sharing::kReadOnly).value();
  const uint32_t number_ = memory::SharedArenaOf(arena_)->number;
  Descriptor rank_;
  Channel channel_{Connect()};
  Shares shares_{channel_};
};

TEST_F(SharesTest, SharesAnArenaOnceAndUnsharesItWhenItIsFreed) {
  for (int i = 0; i < 2; ++i) shares_.Add(*memory::SharedArenaOf(arena_), arena_, /*pins=*/false);
  shares_.Prune();
  EXPECT_EQ(Told().share().memory(), number_);
  EXPECT_EQ(Told().ByteSizeLong(), 0);
  arena_.reset();
  shares_.Prune();
  EXPECT_THAT(Told().unshare().memories(), testing::ElementsAre(number_));
}

TEST_F(SharesTest, PinnedPagesStayGrantedUntilTheRankIsToldToUnmapThem) {
  const std::weak_ptr grant = memory::SharedArenaOf(arena_)->grant;
  shares_.Add(*memory::SharedArenaOf(arena_), arena_, /*pins=*/true);
  arena_.reset();
  EXPECT_FALSE(grant.expired());
  shares_.Prune();
  EXPECT_TRUE(grant.expired());
}

}  // namespace
}  // namespace weightsync::window
