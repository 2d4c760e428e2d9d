#include "agent/transport/net/channel.h"
#include "agent/transport/tcp/tcp_receiver.h"
#include "common/protocol.h"
#include "tests/agent/transport/rig.h"

namespace weightsync::transport {
namespace {

using testing::ElementsAre, testing::HasSubstr;

// One end of a connection, for a test to speak on by hand.
class RawEnd {
 public:
  explicit RawEnd(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  void Send(const google::protobuf::MessageLite& message) const { SendMessage(*connection_, message); }
  void Write(std::string bytes) const {
    std::promise<void> written;
    connection_->Write(std::move(bytes), {}, [&](const absl::Status&) { written.set_value(); });
    written.get_future().wait();
  }
  template <typename Message>
  absl::StatusOr<Message> Read() const {
    Message message;
    const auto read = std::make_shared<std::promise<absl::Status>>();
    ReadMessage(connection_, kMaxHelloBytes, message,
                [read](const absl::Status& status) { read->set_value(status); });
    RETURN_IF_ERROR(read->get_future().get());
    return message;
  }
  void Close() const { connection_->Close(absl::CancelledError()); }

 private:
  const std::shared_ptr<Connection> connection_;
};

pb::SessionHello HelloFor(const std::string& sync) {
  pb::SessionHello hello;
  hello.set_protocol(kProtocol);
  hello.set_sync(sync);
  hello.set_transport(pb::HOST);
  return hello;
}

class TcpTest : public testing::Test {
 protected:
  RawEnd Dial(const TestAgent& agent, Purpose purpose) const {
    return RawEnd(reactor_->Dial({HostPort::Parse(agent.address).value()}, purpose));
  }

  TestAgent::Options options_;
  std::unique_ptr<Reactor> reactor_ = Reactor::Start(1, options_.network.credentials).value();
  PieceChecker got_;
};

TEST_F(TcpTest, OnlyAnAgentOfTheSameAuthorityIsServed) {
  const TestAuthority ours;
  const TestAuthority theirs;
  const auto read_as = [&](const Credentials& credentials, const TestAgent& from) {
    options_.network.credentials = credentials;
    return TestAgent(options_, nullptr).Read(from.address, std::ref(got_));
  };
  const Credentials plain = options_.network.credentials;
  options_.network.credentials = ours.Issue(kAgentIdentity);
  const TestAgent sender(options_, Sending({1}));
  EXPECT_TRUE(Says(read_as(plain, sender), "only one of the two has --tls-dir"));
  EXPECT_TRUE(Says(read_as(ours.Issue(kOperatorIdentity), sender),
                   "refuses: only a certificate for weightsync-agent"));
  const Credentials stranger = theirs.Issue(kAgentIdentity);
  EXPECT_TRUE(Says(read_as(stranger, sender), "its certificate does not verify"));
  std::ofstream(stranger.folder() / kAuthorityFile, std::ios::app)
      << std::ifstream(ours.path() / kAuthorityFile).rdbuf();
  EXPECT_TRUE(absl::IsUnavailable(read_as(stranger, sender)));
  EXPECT_EQ(sender.faults.made, 0);

  options_.network.credentials = ours.Issue(kOperatorIdentity);
  const TestAgent impostor(options_, Sending({1}));
  EXPECT_TRUE(Says(read_as(ours.Issue(kAgentIdentity), impostor), "its certificate is not an agent's"));
  EXPECT_TRUE(got_.pieces.empty());
  EXPECT_EQ(read_as(ours.Issue(kAgentIdentity), sender), absl::OkStatus());
}

TEST_F(TcpTest, TheNextConnectionUsesRotatedFiles) {
  const TestAuthority before;
  const TestAuthority after;
  const Credentials rotated = after.Issue(kAgentIdentity);
  const Credentials mounted = options_.network.credentials = before.Issue(kAgentIdentity);
  const TestAgent sender(options_, Sending({1}));
  options_.network.credentials = rotated;
  const auto read = [&] { return TestAgent(options_, nullptr).Read(sender.address, std::ref(got_)); };
  EXPECT_TRUE(Says(read(), "its certificate does not verify"));
  std::filesystem::copy(
      rotated.folder(), mounted.folder(),
      std::filesystem::copy_options::overwrite_existing | std::filesystem::copy_options::recursive);
  EXPECT_EQ(read(), absl::OkStatus());
}

TEST_F(TcpTest, AConnectionJoinsOnlyWithItsOwnSyncsKey) {
  const TestAgent sender(options_, Sending({1}));
  const RawEnd session = Dial(sender, Purpose::kQueries);
  session.Send(HelloFor("sync"));
  pb::TcpOffer offer;
  ASSERT_TRUE(offer.ParseFromString(session.Read<pb::ToReceiver>()->note()));
  const auto refusal = [&](const std::string& sync, const std::string& key) {
    pb::TcpJoin join;
    join.set_sync(sync);
    join.set_key(key);
    const RawEnd data = Dial(sender, Purpose::kData);
    data.Send(join);
    return data.Read<pb::TcpWelcome>()->refusal();
  };
  EXPECT_EQ(refusal("other", offer.key()), "no link of that sync has that key.");
  EXPECT_EQ(refusal("sync", std::string(offer.key().size(), 'x')), "no link of that sync has that key.");
  EXPECT_EQ(refusal("sync", offer.key()), "");
}

TEST_F(TcpTest, ASessionRefusesAnotherProtocolAndAQueryOfAnotherSync) {
  const TestAgent sender(options_, Sending({1}));
  pb::SessionHello hello = HelloFor("sync");
  hello.clear_transport();
  pb::ToSender ask;
  ask.mutable_query()->set_sync("other");
  const RawEnd session = Dial(sender, Purpose::kQueries);
  session.Send(hello);
  session.Send(ask);
  EXPECT_THAT(session.Read<pb::ToReceiver>()->ending().message(), HasSubstr("only of its own sync"));

  hello.set_protocol(99);
  const RawEnd newer = Dial(sender, Purpose::kQueries);
  newer.Send(hello);
  EXPECT_EQ(newer.Read<pb::ToReceiver>()->ending().message(),
            absl::StrCat("it speaks protocol ", kProtocol, ", and this node speaks 99."));
}

TEST_F(TcpTest, ASliceThatIsCutShortOrLiesOutsideItsBatchEndsTheQuery) {
  Queue<std::shared_ptr<Connection>> accepted;
  const auto accept = [&](std::shared_ptr<Connection> connection, Purpose, const absl::Status&) {
    accepted.Push(std::move(connection));
  };
  const std::unique_ptr<Endpoint> listener = reactor_->Listen({"127.0.0.1", 0}, {accept}).value();
  options_.network.tcp_connections = 1;
  const TestAgent receiver(options_, nullptr);
  const std::pair<Slice, const char*> cases[] = {{{0, 0, 100}, "closed the connection"},
                                                 {{0, 0, 101}, "belongs to no batch"},
                                                 {{0, UINT32_MAX, 100}, "belongs to no batch"}};
  for (const auto& [slice, cause] : cases) {
    auto read =
        std::async(std::launch::async, [&] { return receiver.Read(listener->address(), std::ref(got_)); });
    const RawEnd session(*accepted.Pop());
    pb::TcpOffer offer;
    offer.set_key("key");
    pb::ToReceiver message;
    message.set_note(offer.SerializeAsString());
    session.Send(message);
    message.mutable_batch()->add_deliveries()->add_sizes(100);
    message.set_host_bytes(100);
    session.Send(message);
    const RawEnd data(*accepted.Pop());
    EXPECT_EQ(data.Read<pb::TcpJoin>()->key(), "key");
    data.Send(pb::TcpWelcome());
    data.Write(std::string(reinterpret_cast<const char*>(&slice), sizeof(slice)) + std::string(99, 'x'));
    data.Close();
    EXPECT_TRUE(Says(read.get(), cause)) << cause;
    EXPECT_TRUE(got_.pieces.empty());
  }
}

TEST_F(TcpTest, WeightsTakeEveryInterfaceThatTheSenderOffers) {
  const TestAgent receiver(options_, nullptr);
  options_.network.interfaces = {{"lo", "127.0.0.2", 8}, {"lo", "127.0.0.3", 8}};
  const TestAgent sender(options_, Sending({5 << 20}));
  ASSERT_OK(receiver.Read(sender.address, std::ref(got_)));
  EXPECT_EQ(got_.fallback, "");
  auto& chooser = dynamic_cast<Chooser&>(*receiver.network->Dial(sender.address));
  EXPECT_EQ(chooser.TakeSession({receiver.sync->Find(pb::HOST)})->state().via,
            "4 TCP connections to 127.0.0.2, 127.0.0.3");

  const RawEnd session(
      reactor_->Dial({{"127.0.0.2", HostPort::Parse(sender.address)->port}}, Purpose::kQueries));
  session.Send(HelloFor("sync"));
  EXPECT_EQ(session.Read<pb::ToReceiver>()->ending().message(),
            "that address is only for weights. Use that of its --listen.");
}

TEST_F(TcpTest, IfNoInterfaceCanBeReachedWeightsGoWhereQueriesDoAndTheBatchSaysSo) {
  // No socket can be bound to an address that is kept for documentation, so nothing is sent from it.
  options_.network.interfaces = {{"lo", "127.0.0.2", 8}};
  const TestAgent sender(options_, Sending({5 << 20}));
  options_.network.interfaces = {{"gone", "192.0.2.1", 24}};
  const TestAgent receiver(options_, nullptr);
  ASSERT_OK(receiver.Read(sender.address, std::ref(got_)));
  EXPECT_THAT(got_.sizes, ElementsAre(5 << 20));
  EXPECT_THAT(got_.fallback, HasSubstr("slower than it could be: its address 127.0.0.2"));
}

TEST_F(TcpTest, ALinkOverInterfacesThatHangsIsReplacedAndTheQueryGoesOn) {
  options_.timeout = std::chrono::seconds(1);
  options_.network.interfaces = {{"lo", "127.0.0.2", 8}};
  TestAgent* self = nullptr;
  TestAgent sender(options_, [&](const pb::PieceQuery& query, const Wait& wait, const BatchHandler& handler) {
    self->faults.moves_before_silence = query.get().answered().empty() ? 1 : INT_MAX;
    return Sending({1, 2, 3})(query, wait, handler);
  });
  self = &sender;
  ASSERT_OK(TestAgent(options_, nullptr).Read(sender.address, std::ref(got_)));
  EXPECT_THAT(got_.pieces, ElementsAre(0, 1, 2));
  EXPECT_GE(sender.faults.made, 2);
}

TEST_F(TcpTest, AConnectionThatTheReceiverGivesUpDoesNotFailTheLink) {
  const TestAgent sender(options_, Sending({1}));
  const RawEnd session = Dial(sender, Purpose::kQueries);
  session.Send(HelloFor("sync"));
  pb::TcpOffer offer;
  ASSERT_TRUE(offer.ParseFromString(session.Read<pb::ToReceiver>()->note()));
  pb::TcpJoin join;
  join.set_sync("sync");
  join.set_key(offer.key());
  const RawEnd given_up = Dial(sender, Purpose::kData);
  const RawEnd kept = Dial(sender, Purpose::kData);
  for (const RawEnd* data : {&given_up, &kept}) {
    data->Send(join);
    EXPECT_GT(data->Read<pb::TcpWelcome>()->padding().size(), 2 * 9000);
  }
  given_up.Close();
  kept.Write("y");
  pb::ToSender ask;
  *ask.mutable_query() = sender.Query();
  session.Send(ask);
  pb::ToReceiver heard;
  while (!(heard = session.Read<pb::ToReceiver>().value()).has_ending()) {
  }
  EXPECT_EQ(OutcomeOf(heard.ending()).status, absl::OkStatus());
}

TEST_F(TcpTest, AWatchTriesAnInterfaceThatItLackedAgainBetweenVersions) {
  options_.timeout = std::chrono::milliseconds(600);
  options_.network.interfaces = {{"lo", "127.0.0.2", 8}};
  const TestAgent sender(options_,
                         [](const pb::PieceQuery& query, const Wait& wait, const BatchHandler& handler) {
                           for (uint64_t version = query.version() + 1;
                                wait.interrupt.Sleep(std::chrono::milliseconds(20)); ++version) {
                             pb::PieceBatch batch;
                             batch.set_version(version);
                             batch.set_closed(true);
                             RETURN_IF_ERROR(handler(std::move(batch), {}));
                           }
                           return wait.interrupt.status();
                         });
  options_.network.interfaces = {{"gone", "192.0.2.1", 24}};
  const TestAgent receiver(options_, nullptr);
  pb::PieceQuery watch = receiver.Query();
  watch.mutable_watch();
  uint64_t last = 0;
  const absl::Status ended =
      receiver.network->Dial(sender.address)
          ->Read(watch, nullptr, LongWait(), [&](pb::PieceBatch&& batch, const Payload&) {
            if (!IsIdle(batch)) {
              EXPECT_EQ(batch.version(), ++last);
            }
            return sender.faults.made >= 3 ? Unavailable("enough.") : absl::OkStatus();
          });
  EXPECT_TRUE(Says(ended, "enough.")) << ended;
}

TEST_F(TcpTest, AnInterfaceThatTheNameInListenCoversIsNotListenedOnTwice) {
  options_.network.interfaces = {{"lo", "127.0.0.1", 8}};
  options_.address = "localhost:0";
  const TestAgent sender(options_, Sending({1}));
  ASSERT_OK(TestAgent(options_, nullptr).Read(sender.address, std::ref(got_)));
  EXPECT_EQ(got_.fallback, "");
}

TEST(TcpRoutes, PairInterfacesBySubnetAndOtherwiseByOrder) {
  const auto routes = [](const std::vector<std::string>& hosts, const std::vector<Interface>& own) {
    pb::TcpOffer offer;
    offer.mutable_hosts()->Assign(hosts.begin(), hosts.end());
    std::vector<std::string> found;
    for (const Reactor::Route& route : RoutesTo(offer, own))
      found.push_back(route.from + "@" + route.interface);
    return found;
  };
  const std::vector<Interface> own = {{"a", "10.1.0.1", 23}, {"b", "10.2.0.1", 24}};
  EXPECT_THAT(routes({"10.2.0.9", "10.1.1.9"}, own), ElementsAre("10.2.0.1@b", "10.1.0.1@a"));
  EXPECT_THAT(routes({"10.1.2.9", "10.8.0.9", "fd00::1"}, own), ElementsAre("10.1.0.1@", "10.2.0.1@", "@"));
  EXPECT_THAT(routes({"10.1.0.8", "10.1.0.9"}, {{"a", "10.1.0.1", 24}, {"b", "10.1.0.2", 24}}),
              ElementsAre("10.1.0.1@a", "10.1.0.2@b"));
  EXPECT_THAT(routes({"10.1.0.8"}, {}), ElementsAre("@"));
}

TEST(TcpSlices, CoverAMoveOnceWhateverItsSize) {
  for (int64_t bytes = 1; bytes < int64_t{70} << 20; bytes += 1 + bytes / 7) {
    for (const int64_t size :
         {bytes, memory::RoundUp(bytes, Slice::kMostBytes), memory::RoundUp(bytes, Slice::kMostBytes) + 1}) {
      int64_t end = 0;
      for (int64_t i = 0; i < Slice::Count(size); ++i) {
        const Slice slice = Slice::Of(0, size, i);
        ASSERT_TRUE(slice.offset == end && slice.bytes > 0 && slice.bytes <= Slice::kMostBytes) << size;
        end += slice.bytes;
      }
      ASSERT_EQ(end, size);
    }
  }
}

}  // namespace
}  // namespace weightsync::transport
