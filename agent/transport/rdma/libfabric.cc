#include "agent/transport/rdma/libfabric.h"

#include <sys/resource.h>

#include <csignal>
#include <cstring>
#include <map>

#include "absl/synchronization/mutex.h"
#include "common/text.h"

namespace weightsync::transport::rdma {
namespace {

// From this version on, EFA reads with its hardware where that can. Forcing it to, with
// FI_EFA_USE_DEVICE_RDMA, aborts the process where it cannot.
constexpr uint32_t kNewestInterface = FI_VERSION(1, 18);

// Some providers' libraries install handlers that end the process, as they are loaded.
class KeepSignalHandlers {
 public:
  KeepSignalHandlers() {
    for (const int number : {SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM})
      sigaction(number, nullptr, &handlers_[number]);
  }
  ~KeepSignalHandlers() {
    for (const auto& [number, handler] : handlers_) sigaction(number, &handler, nullptr);
  }

 private:
  std::map<int, struct sigaction> handlers_;
};

// Pinning fails with any of several codes, none of which names the limit.
std::string LockLimitAdvice(int64_t error) {
  rlimit limit{};
  if ((error != FI_ENOMEM && error != FI_EPERM && error != FI_EAGAIN) ||
      getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
    return "";
  return absl::StrCat(" The agent's memlock limit is ", HumanBytes(limit.rlim_cur),
                      ". Raise it, or give the agent the capability IPC_LOCK.");
}

}  // namespace

absl::StatusOr<const Libfabric*> Libfabric::Load() {
  static absl::Mutex mutex(absl::kConstInit);
  static const Libfabric* loaded = nullptr;  // Never destroyed, like the library.
  absl::MutexLock lock(&mutex);
  if (loaded != nullptr) return loaded;
  const KeepSignalHandlers keep;
  std::unique_ptr<Libfabric> fabric(new Libfabric);
  if (const absl::Status& status = fabric->library.status(); !status.ok())
    return Unavailable(status.message(),
                       " Install libfabric 1.9 or later, or name its file in WEIGHTSYNC_FABRIC_LIBRARY.");
  // The first query is what loads the providers.
  fabric->Query().IgnoreError();
  return loaded = fabric.release();
}

absl::StatusOr<std::shared_ptr<fi_info>> Libfabric::Query(const std::string& provider,
                                                          const std::string& host) const {
  const auto free_info = [this](fi_info* info) { fi_freeinfo(info); };
  const std::shared_ptr<fi_info> hints(fi_dupinfo(nullptr), free_info);
  if (hints == nullptr) return Check(-FI_ENOMEM, "list its providers");
  // No message is ever sent, but providers that are layered on others use messages of their own.
  hints->caps = FI_MSG | FI_RMA | FI_READ | FI_REMOTE_READ;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->mr_mode =
      FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
  // A registration is closed on whichever thread frees its arena.
  hints->domain_attr->threading = FI_THREAD_SAFE;
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  if (!provider.empty()) hints->fabric_attr->prov_name = strdup(provider.c_str());

  fi_info* found = nullptr;
  const int result =
      fi_getinfo(std::min(fi_version(), kNewestInterface), host.empty() ? nullptr : host.c_str(), nullptr,
                 host.empty() ? 0 : FI_SOURCE | FI_NUMERICHOST, hints.get(), &found);
  if (result != -FI_ENODATA)
    RETURN_IF_ERROR(Check(result, host.empty() ? "list its providers" : "listen at " + host));
  return result == 0 ? std::shared_ptr<fi_info>(found, free_info) : nullptr;
}

absl::Status Libfabric::Check(int64_t result, absl::string_view action) const {
  if (result >= 0) return absl::OkStatus();
  return Unavailable("libfabric cannot ", action, ": ", fi_strerror(static_cast<int>(-result)), ".",
                     LockLimitAdvice(-result));
}

std::string Libfabric::version() const {
  const uint32_t number = fi_version();
  return absl::StrCat(FI_MAJOR(number), ".", FI_MINOR(number));
}

std::string Setting(const std::string& variable) {
  const char* const value = std::getenv(variable.c_str());  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

void SetDefaultSettings() {
  constexpr std::pair<const char*, const char*> kDefaults[] = {
      // PSM's libraries would take over SIGTERM and SIGSEGV.
      {"IPATH_NO_BACKTRACE", "1"},
      {"HFI_NO_BACKTRACE", "1"},
      // A cache would keep pages pinned, and keys valid, after an arena has left the ledger.
      {"FI_MR_CACHE_MAX_COUNT", "0"},
      {"FI_MR_CACHE_MONITOR", "disabled"},
      // Otherwise a child process could take pinned pages from under the network card.
      {"RDMAV_FORK_SAFE", "1"},
      {"FI_EFA_FORK_SAFE", "1"},
      // Nothing may open a fixed port, or fill the container's small /dev/shm.
      {"FI_VERBS_DGRAM_USE_NAME_SERVER", "0"},
      {"FI_EFA_ENABLE_SHM_TRANSFER", "0"},
      // rxm pins thousands of buffers for messages, 33 MiB at their usual size, and reads need none of them.
      {"FI_OFI_RXM_BUFFER_SIZE", "256"},
      // Its completion queue has the sum of the first two times the third, and Soft-RoCE allows 32,767. Each
      // peer reserves the first, so these leave room for about a thousand peers.
      {"FI_OFI_RXM_MSG_RX_SIZE", "16"},
      {"FI_OFI_RXM_MSG_TX_SIZE", "48"},
      {"FI_UNIVERSE_SIZE", "255"},
      // Otherwise it ignores a new connection for 10 ms, through which its wait object keeps waking the
      // thread.
      {"FI_OFI_RXM_CM_PROGRESS_INTERVAL", "0"},
  };
  for (const auto& [variable, value] : kDefaults)
    setenv(variable, value, /*replace=*/0);  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace weightsync::transport::rdma
