#include "common/http_server.h"

#include <httplib.h>

#include <thread>

#include "common/loopback.h"
#include "common/status.h"

namespace weightsync {
namespace {

class HttpServer final : public Endpoint {
 public:
  HttpServer(std::function<std::string()> metrics, std::function<bool()> ready, bool owner_only) {
    // One request to a connection, so that an idle scraper holds no thread and delays no shutdown.
    server_.set_keep_alive_max_count(1);
    server_.set_keep_alive_timeout(1);
    server_.set_payload_max_length(4096);
    // The default, SO_REUSEPORT, would let a second server share the port.
    server_.set_socket_options([](int socket) {
      const int yes = 1;
      setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
    });
    server_.Get("/metrics", [this, owner_only, metrics = std::move(metrics)](const httplib::Request& request,
                                                                             httplib::Response& response) {
      const absl::Status allowed = owner_only ? RequireOwner({request.remote_addr, request.remote_port},
                                                             bound_, "read an agent's metrics")
                                              : absl::OkStatus();
      if (!allowed.ok()) {
        response.status = 403;
        return response.set_content(absl::StrCat(allowed.message(), "\n"), "text/plain");
      }
      response.set_content(metrics(), "text/plain; version=0.0.4; charset=utf-8");
    });
    server_.Get("/healthz", [](const httplib::Request&, httplib::Response& response) {
      response.set_content("ok\n", "text/plain");
    });
    server_.Get("/readyz", [ready = std::move(ready)](const httplib::Request&, httplib::Response& response) {
      response.status = ready() ? 200 : 503;
      response.set_content(response.status == 200 ? "ok\n" : "not ready\n", "text/plain");
    });
  }

  ~HttpServer() override { server_.stop(); }

  bool Start(const HostPort& listen) {
    bound_ = listen;
    if (listen.port == 0) bound_.port = server_.bind_to_any_port(listen.host);
    if (listen.port == 0 ? bound_.port < 0 : !server_.bind_to_port(listen.host, listen.port)) return false;
    // The server would start its workers after start-up, and abort if it could not. It takes these over.
    server_.new_task_queue = [workers = new httplib::ThreadPool(4)] { return workers; };
    thread_ = std::jthread([this] { server_.listen_after_bind(); });
    // stop() does nothing until the loop is running.
    while (!server_.is_running()) std::this_thread::yield();
    return true;
  }

  std::string address() const override { return bound_.ToString(); }

 private:
  HostPort bound_;
  httplib::Server server_;
  std::jthread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Endpoint>> ServeHttp(const HostPort& listen,
                                                    std::function<std::string()> metrics,
                                                    std::function<bool()> ready, bool owner_only) {
  auto server = std::make_unique<HttpServer>(std::move(metrics), std::move(ready), owner_only);
  if (!server->Start(listen)) return CannotListen(listen, "--metrics-listen");
  return server;
}

}  // namespace weightsync
