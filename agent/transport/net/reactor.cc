#include "agent/transport/net/reactor.h"

#include <atomic>
#include <csignal>
#include <future>

#include "agent/transport/net/handshake.h"
#include "common/status.h"
#include "common/thread.h"

namespace weightsync::transport {
namespace {

// For a caller to say who it is and what it wants.
constexpr std::chrono::seconds kGreetingTimeout(20);
// After accept has failed, as it does when the process is out of descriptors.
constexpr std::chrono::milliseconds kAcceptPause(100);

// A socket for each address that the host stands for. `address` gets the port that they were given.
std::vector<Descriptor> OpenListeners(HostPort& address, asio::io_context& context) {
  asio::error_code error;
  std::set<asio::ip::address> hosts;
  for (const auto& found :
       asio::ip::tcp::resolver(context).resolve(address.host, "0", asio::ip::resolver_base::passive, error))
    hosts.insert(found.endpoint().address());
  // Either wildcard stands for both.
  const bool wildcard = hosts.size() == 1 && hosts.begin()->is_unspecified();
  if (wildcard) hosts = {asio::ip::address_v4::any(), asio::ip::address_v6::any()};
  std::vector<Descriptor> listeners;
  for (const asio::ip::address& host : hosts) {
    const asio::ip::tcp::endpoint end(host, address.port);
    Descriptor opened(socket(end.protocol().family(), SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    const int yes = 1;
    setsockopt(opened.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
    if (host.is_v6()) setsockopt(opened.get(), IPPROTO_IPV6, IPV6_V6ONLY, &yes, sizeof(yes));
    if (bind(opened.get(), end.data(), end.size()) == 0 && listen(opened.get(), SOMAXCONN) == 0) {
      address.port = AddressOf(opened.get(), getsockname).port;
      listeners.push_back(std::move(opened));
    } else if (errno == EADDRINUSE) {
      return {};
    }
  }
  return listeners;
}

// A listener's acceptors, which connections that are still in their handshake may outlive.
struct Gate {
  absl::Mutex mutex;
  bool open ABSL_GUARDED_BY(mutex) = true;
};

Reactor::Acceptors Gated(const Reactor::Acceptors& given, const std::shared_ptr<Gate>& gate) {
  Reactor::Acceptors gated;
  gated.transfer = [gate, transfer = given.transfer](std::shared_ptr<Connection> connection, Purpose purpose,
                                                     const absl::Status& allowed) {
    absl::ReaderMutexLock lock(&gate->mutex);
    gate->open ? transfer(std::move(connection), purpose, allowed)
               : connection->Close(absl::CancelledError());
  };
  if (given.other == nullptr) return gated;
  gated.other = [gate, other = given.other](Descriptor socket) {
    absl::ReaderMutexLock lock(&gate->mutex);
    if (gate->open) other(std::move(socket));
  };
  return gated;
}

// Accepts on one socket. For its loop's thread.
struct Port final : Loop::Member, std::enable_shared_from_this<Port> {
  Port(Loop& loop, Descriptor socket, std::function<void(Descriptor)> accepted)
      : loop(loop),
        descriptor(loop.context(), socket.release()),
        pause(loop.context()),
        accepted(std::move(accepted)) {}

  void Shut(const absl::Status&) override {
    asio::error_code ignored;
    descriptor.close(ignored);
    loop.open.erase(shared_from_this());
  }

  void Accept() {
    if (!descriptor.is_open()) return;
    for (int socket = 0;
         (socket = accept4(descriptor.native_handle(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)) >= 0;)
      accepted(Descriptor(socket));
    const auto again = [self = shared_from_this()](const asio::error_code&) { self->Accept(); };
    if (errno == EAGAIN) return descriptor.async_wait(asio::posix::descriptor_base::wait_read, again);
    pause.expires_after(kAcceptPause);
    pause.async_wait(again);
  }

  Loop& loop;
  asio::posix::stream_descriptor descriptor;
  asio::steady_timer pause;
  const std::function<void(Descriptor)> accepted;
};

class Listener final : public Endpoint {
 public:
  Listener(HostPort address, Loop& loop, std::shared_ptr<Gate> gate, std::vector<std::shared_ptr<Port>> ports)
      : address_(std::move(address)), loop_(loop), gate_(std::move(gate)), ports_(std::move(ports)) {
    for (const std::shared_ptr<Port>& port : ports_) {
      loop_.Post([port] {
        port->loop.open.insert(port);
        port->Accept();
      });
    }
  }

  // It waits, so that the port can be listened on again at once.
  ~Listener() override {
    gate_->mutex.Lock();
    gate_->open = false;
    gate_->mutex.Unlock();
    std::packaged_task<void()> close([ports = std::move(ports_)] {
      for (const std::shared_ptr<Port>& port : ports) port->Shut(absl::CancelledError());
    });
    const std::future<void> closed = close.get_future();
    loop_.Post([task = std::move(close)]() mutable { task(); });
    closed.wait();
  }

  std::string address() const override { return address_.ToString(); }

 private:
  const HostPort address_;
  Loop& loop_;
  const std::shared_ptr<Gate> gate_;
  std::vector<std::shared_ptr<Port>> ports_;
};

class LoopReactor final : public Reactor {
 public:
  explicit LoopReactor(const Credentials& credentials) : trust_(credentials) {}
  ~LoopReactor() override { Stop(); }

  void Stop() override {
    for (const std::shared_ptr<Loop>& loop : loops_) loop->Stop();
    threads_.clear();
  }

  absl::Status AddLoop() {
    const std::shared_ptr<Loop>& loop = loops_.emplace_back(std::make_shared<Loop>());
    ASSIGN_OR_RETURN(threads_.emplace_back(), StartThread("its sockets", [loop] {
                       sigset_t broken_pipe;  // OpenSSL writes with no MSG_NOSIGNAL.
                       sigemptyset(&broken_pipe);
                       sigaddset(&broken_pipe, SIGPIPE);
                       pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
                       loop->Run();
                     }));
    return absl::OkStatus();
  }

  std::shared_ptr<Connection> Dial(Route route, Purpose purpose) override {
    return Open([this, route = std::move(route), purpose](const auto& connection, Loop& loop) {
      BeginCall(connection, loop, route, purpose, trust_);
    });
  }

  absl::StatusOr<std::unique_ptr<Endpoint>> Listen(HostPort address, Acceptors acceptors) override {
    Loop& first = *loops_.front();
    const auto gate = std::make_shared<Gate>();
    const auto accepted = [this, gated = Gated(acceptors, gate)](Descriptor socket) {
      Open([this, gated, held = std::make_shared<Descriptor>(std::move(socket))](const auto& connection,
                                                                                 Loop&) {
        connection->CloseAt(Clock::now() + kGreetingTimeout, Timeout("it did not say what it wants."));
        AnswerCall(connection, std::move(*held), gated, trust_);
      });
    };
    std::vector<std::shared_ptr<Port>> ports;
    for (Descriptor& socket : OpenListeners(address, first.context()))
      ports.push_back(std::make_shared<Port>(first, std::move(socket), accepted));
    if (ports.empty()) return Unavailable("cannot listen on ", address.ToString(), ".");
    return std::make_unique<Listener>(address, first, gate, std::move(ports));
  }

 private:
  // Connections take the loops in turn, so those of one link are served side by side.
  std::shared_ptr<Connection> Open(std::function<void(const std::shared_ptr<LoopConnection>&, Loop&)> begin) {
    const std::shared_ptr<Loop>& loop = loops_[opened_++ % loops_.size()];
    auto connection = std::make_shared<LoopConnection>(loop);
    loop->Post([connection, &loop = *loop, begin = std::move(begin)] {
      loop.open.insert(connection);
      begin(connection, loop);
    });
    return connection;
  }

  Trust trust_;
  std::atomic<size_t> opened_ = 0;
  std::vector<std::shared_ptr<Loop>> loops_;
  std::vector<std::jthread> threads_;  // Last, as they use the rest.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Reactor>> Reactor::Start(int threads, const Credentials& credentials) {
  auto reactor = std::make_unique<LoopReactor>(credentials);
  for (int i = 0; i < threads; ++i) RETURN_IF_ERROR(reactor->AddLoop());
  return reactor;
}

}  // namespace weightsync::transport
