#include "common/loopback.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <sys/stat.h>

namespace weightsync {
namespace {

TcpSocket SocketOf(const Descriptor& descriptor) {
  struct stat status {};
  EXPECT_EQ(fstat(descriptor.get(), &status), 0);
  return {geteuid(), status.st_ino};
}

// The listener's host. An IPv6 socket shows an IPv4 address in another form, and gRPC opens those.
class LoopbackTest : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    sockaddr_in v4{.sin_family = AF_INET};
    sockaddr_in6 v6{.sin6_family = AF_INET6};
    const bool old = inet_pton(AF_INET, GetParam(), &v4.sin_addr) == 1;
    inet_pton(AF_INET6, GetParam(), &v6.sin6_addr);
    sockaddr* address = old ? reinterpret_cast<sockaddr*>(&v4) : reinterpret_cast<sockaddr*>(&v6);
    socklen_t size = old ? sizeof(v4) : sizeof(v6);
    listener_ = Descriptor(socket(address->sa_family, SOCK_STREAM, 0));
    ASSERT_EQ(bind(listener_.get(), address, size), 0);
    ASSERT_EQ(listen(listener_.get(), 1), 0);
    ASSERT_EQ(getsockname(listener_.get(), address, &size), 0);
    address_ = {"127.0.0.1", ntohs(old ? v4.sin_port : v6.sin6_port)};
  }

  Descriptor listener_;
  HostPort address_;
};

TEST_P(LoopbackTest, BothWaysFindOpenSocketsAndNoClosedOne) {
  for (const auto find : {FindByNetlink, FindInProc}) {
    EXPECT_EQ(find(address_, {}), SocketOf(listener_));
    TcpConnection connection = ConnectToOwner({"localhost", address_.port}).value();
    const Descriptor accepted(accept(listener_.get(), nullptr, nullptr));
    EXPECT_EQ(find(connection.local, address_), SocketOf(connection.socket));
    EXPECT_EQ(find(address_, connection.local), SocketOf(accepted));
    EXPECT_TRUE(RequireOwner(connection.local, address_, "call").ok());
    EXPECT_EQ(find(address_, {"127.0.0.1", 1}), std::nullopt) << "the listener stood in for a connection";

    close(connection.socket.release());
    EXPECT_EQ(find(connection.local, address_), std::nullopt);
    EXPECT_TRUE(absl::IsPermissionDenied(RequireOwner(connection.local, address_, "call")));
  }
}

INSTANTIATE_TEST_SUITE_P(Hosts, LoopbackTest, testing::Values("127.0.0.1", "::ffff:127.0.0.1"));

}  // namespace
}  // namespace weightsync
