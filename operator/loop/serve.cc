#include "operator/loop/serve.h"

#include "absl/strings/str_split.h"
#include "common/http_server.h"
#include "common/log.h"
#include "common/process.h"
#include "common/status.h"
#include "common/text.h"
#include "operator/loop/controller.h"
#include "operator/loop/elector.h"
#include "operator/loop/metrics.h"

namespace weightsync {
namespace {

absl::StatusOr<Selector> ParseAgentSelector(const std::string& text) {
  Selector selector;
  for (const absl::string_view term : absl::StrSplit(text, ',')) {
    const std::vector<std::string> parts = absl::StrSplit(term, '=');
    if (parts.size() != 2 || parts[0].empty() || term.find_first_of("! ") != absl::string_view::npos)
      return SpecError("--agent-selector must be of the form key=value,key=value, not ", Quoted(text), ".");
    selector.requirements.push_back({parts[0], Selector::Operator::kIn, {parts[1]}});
  }
  return selector;
}

// Has a controller for as long as each term lasts. Losing the Lease is no reason to exit: the API server may
// merely have been down.
class Candidate {
 public:
  Candidate(kube::ApiClient& api, Counters& counters, const Elector::Options& election,
            const Controller::Options& control)
      : elector_(api, election), thread_([this, &api, &counters, control] {
          while (const std::optional<uint64_t> term = elector_.Acquire(stop_)) {
            Log(Level::kInfo, "leading", {{"term", absl::StrCat(*term)}});
            Exchange(std::make_unique<Controller>(api, counters, control, *term));
            elector_.Hold(stop_);
            Exchange(nullptr);
          }
          elector_.Release();
        }) {}

  ~Candidate() { stop_.Raise(absl::CancelledError()); }

  bool ready() const {
    absl::MutexLock lock(&mutex_);
    return elector_.connected() && (controller_ == nullptr || controller_->ready());
  }

  void Collect(Scrape& scrape) const {
    absl::MutexLock lock(&mutex_);
    scrape.Add(metric::kLeader, {}, controller_ != nullptr ? 1 : 0);
    if (controller_ != nullptr) controller_->Collect(scrape);
  }

 private:
  // The old one is destroyed without the lock, so that probes are answered meanwhile.
  std::unique_ptr<Controller> Exchange(std::unique_ptr<Controller> next) {
    absl::MutexLock lock(&mutex_);
    return std::exchange(controller_, std::move(next));
  }

  Interrupt stop_;
  Elector elector_;
  mutable absl::Mutex mutex_;
  std::unique_ptr<Controller> controller_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace

absl::Status RunOperator(const OperatorOptions& options) {
  PrepareServer();
  const absl::StatusOr<Selector> agent_selector = ParseAgentSelector(options.agent_selector);
  if (!agent_selector.ok()) return agent_selector.status();
  const absl::StatusOr<HostPort> metrics_listen = HostPort::Parse(options.metrics_listen);
  if (!metrics_listen.ok()) return Prefixed("--metrics-listen", metrics_listen.status());
  const absl::StatusOr<Credentials> credentials = Credentials::Load(options.tls_dir, kOperatorIdentity);
  if (!credentials.ok()) return credentials.status();

  Counters counters;
  for (const char* result : {"unchanged", "written", "outdated", "failed"})
    counters.Count(metric::kReconciles, {{"result", result}}, 0);
  const auto api =
      kube::ApiClient::InCluster(options.service_account_dir, [&](const kube::Request& request, int code) {
        counters.Count(metric::kApiRequests, {{"method", request.method}, {"code", absl::StrCat(code)}});
      });
  if (!api.ok()) return api.status();

  const std::chrono::seconds lease(options.lease_seconds);
  const Candidate candidate(
      **api, counters, {options.name_space, options.lease, options.identity, lease},
      {options.name_space,
       *agent_selector,
       options.agent_port,
       options.identity,
       lease,
       *credentials,
       {options.socket_dir, {options.client_namespaces.begin(), options.client_namespaces.end()}}});
  const auto metrics = [&] {
    Scrape scrape;
    candidate.Collect(scrape);
    counters.Collect({}, scrape);
    credentials->Collect(scrape);
    return scrape.Text();
  };
  const auto http = ServeHttp(*metrics_listen, metrics, [&] { return candidate.ready(); });
  RETURN_IF_ERROR(http.status());
  Log(Level::kInfo, "standing for the Lease",
      {{"lease", options.name_space + "/" + options.lease}, {"identity", options.identity}});
  AwaitEnd(0);
  return absl::OkStatus();
}

}  // namespace weightsync
