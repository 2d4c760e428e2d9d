#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <atomic>
#include <list>

#include "agent/server/listeners.h"
#include "common/interrupt.h"
#include "common/log.h"
#include "common/protocol.h"
#include "common/thread.h"

namespace weightsync::server {
namespace {

namespace fs = std::filesystem;

class RankServer final : public Endpoint {
 public:
  RankServer(fs::path path, Descriptor socket, const Reception& reception)
      : path_(std::move(path)),
        socket_(std::move(socket)),
        reception_(reception),
        acceptor_([this] { Accept(); }) {}

  ~RankServer() override {
    unlink(path_.c_str());
    stop_.Raise(absl::CancelledError());
    shutdown(socket_.get(), SHUT_RDWR);
    acceptor_.join();
    for (const Session& session : sessions_) {
      if (const auto channel = session.channel.lock()) channel->StopReceiving();
    }
  }

  std::string address() const override { return path_; }

 private:
  struct Session {
    std::weak_ptr<window::Channel> channel;
    std::atomic<bool> ended = false;
    std::jthread thread;
  };

  void Accept() {
    while (stop_.status().ok()) {
      Descriptor accepted(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
      if (!accepted.valid()) {
        const int error = errno;
        if (stop_.Sleep(std::chrono::milliseconds(100)))
          Log(Level::kWarning, "cannot accept a client", {{"cause", ErrnoText(error)}});
        continue;
      }
      auto channel = std::make_shared<window::Channel>(std::move(accepted));
      sessions_.remove_if([](const Session& session) { return session.ended.load(); });
      if (sessions_.size() >= kMaxConnections) {
        channel->SendFailure(
            Unavailable("the agent already has ", kMaxConnections, " clients, which is its limit."));
        continue;
      }
      Session& session = sessions_.emplace_back();
      session.channel = channel;
      absl::StatusOr<std::jthread> thread = StartThread("another client", [this, &session, channel] {
        RunSession(channel, reception_);
        session.ended = true;
      });
      if (thread.ok()) {
        session.thread = *std::move(thread);
      } else {
        sessions_.pop_back();
        channel->SendFailure(thread.status());
      }
    }
  }

  const fs::path path_;
  const Descriptor socket_;
  const Reception reception_;
  Interrupt stop_;
  std::list<Session> sessions_;
  std::jthread acceptor_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Endpoint>> ServeRanks(const fs::path& path, mode_t mode,
                                                     const Reception& reception) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.native().size() >= sizeof(address.sun_path)) {
    return SpecError("--socket must have 1 to ", sizeof(address.sun_path) - 1, " bytes, and ", path.string(),
                     " has ", path.native().size(), ".");
  }
  path.native().copy(address.sun_path, sizeof(address.sun_path));
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);

  std::error_code ignored;  // bind reports whatever matters.
  fs::create_directories(path.parent_path(), ignored);
  if (fs::is_socket(path, ignored)) {
    const Descriptor probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (connect(probe.get(), generic, sizeof(address)) == 0 || errno != ECONNREFUSED)
      return Unavailable("another process is serving ", path.string(), ".");
    unlink(path.c_str());
  }
  Descriptor listener(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!listener.valid() || bind(listener.get(), generic, sizeof(address)) != 0 ||
      chmod(path.c_str(), mode) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    return Unavailable("cannot listen on ", path.string(), ": ", ErrnoText(errno), ".");
  }
  return std::make_unique<RankServer>(path, std::move(listener), reception);
}

}  // namespace weightsync::server
