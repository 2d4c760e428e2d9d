#include "agent/transport/tcp/tcp.h"

#include <openssl/rand.h>

#include "agent/transport/net/channel.h"
#include "agent/transport/tcp/tcp_receiver.h"
#include "agent/transport/tcp/tcp_sender.h"
#include "common/protocol.h"
#include "common/status.h"

namespace weightsync::transport {
namespace {

constexpr int kKeyBytes = 16;

class TcpBackend final : public Backend {
 public:
  explicit TcpBackend(TcpLinks& links) : links_(links) {}

  Capabilities capabilities() const override {
    // A move has about four slices, and every connection should have one while the next move is made ready.
    const int connections =
        std::max<int>(links_.settings().connections, std::ssize(links_.settings().interfaces));
    return {.transport = pb::HOST,
            .encrypts = true,
            .reroutes = !links_.settings().interfaces.empty(),
            .window = 1 + (connections + 3) / 4};
  }
  absl::StatusOr<std::shared_ptr<Link>> Connect(const LinkOptions& options,
                                                std::shared_ptr<LinkOwner> owner) override {
    return links_.Connect(options, std::move(owner));
  }

 private:
  TcpLinks& links_;
};

}  // namespace

std::unique_ptr<Backend> TcpLinks::CreateBackend() { return std::make_unique<TcpBackend>(*this); }

absl::StatusOr<std::shared_ptr<Link>> TcpLinks::Connect(const LinkOptions& options,
                                                        std::shared_ptr<LinkOwner> owner) {
  if (options.end == Link::End::kReceiver)
    return std::make_shared<TcpReceiver>(settings_, options, std::move(owner));
  pb::TcpOffer offer;
  offer.mutable_key()->resize(kKeyBytes);
  if (RAND_bytes(reinterpret_cast<unsigned char*>(offer.mutable_key()->data()), kKeyBytes) != 1)
    return Unavailable("OpenSSL has no random bytes for a key.");
  for (const Interface& each : settings_.interfaces) {
    if (!HostPort{each.address}.loopback() || HostPort{options.local_host}.loopback())
      offer.add_hosts(each.address);
  }
  offer.set_port(port_);
  auto sender = std::make_shared<TcpSender>(offer, std::move(owner));
  absl::MutexLock lock(&mutex_);
  std::erase_if(senders_, [](const auto& entry) { return entry.second.expired(); });
  senders_[{options.sync->account.sync, offer.key()}] = sender;
  return sender;
}

std::shared_ptr<TcpSender> TcpLinks::Find(const std::string& sync, const std::string& key) const {
  absl::MutexLock lock(&mutex_);
  const auto found = senders_.find({sync, key});
  return found == senders_.end() ? nullptr : found->second.lock();
}

void TcpLinks::Join(const std::shared_ptr<Connection>& connection, const absl::Status& allowed) {
  const auto join = std::make_shared<pb::TcpJoin>();
  ReadMessage(connection, kMaxHelloBytes, *join, [=, this](const absl::Status& read) {
    if (!read.ok()) return;
    const std::shared_ptr<TcpSender> sender = Find(join->sync(), join->key());
    const absl::Status joined = !allowed.ok()       ? allowed
                                : sender == nullptr ? Unavailable("no link of that sync has that key.")
                                                    : sender->Join(connection);
    if (joined.ok()) return;
    pb::TcpWelcome refusal;
    refusal.set_refusal(std::string(joined.message()));
    SendMessage(*connection, refusal, [=](const absl::Status&) { connection->Close(joined); });
  });
}

}  // namespace weightsync::transport
