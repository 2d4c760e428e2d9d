#include "agent/device/nccl.h"

#include <nccl.h>

#include <cstring>

#include "agent/device/library.h"
#include "common/text.h"

namespace weightsync::device {
namespace {

// The oldest that a supported torch comes with.
constexpr int kOldestNccl = NCCL_VERSION(2, 21, 0);
// Each NCCL channel takes a multiprocessor, and memory for its buffers.
constexpr int kMostChannels = 8;

std::string NcclVersionText(int version) {
  return absl::StrCat(version / 10000, ".", version % 10000 / 100, ".", version % 100);
}

// All that the agent calls in NCCL. No function may be called unless `status` is OK.
struct Nccl {
  static const Nccl& Get() {
    static const Nccl* const nccl = [] {
      auto* made = new Nccl;  // Never destroyed: threads may outlive main.
      made->status = made->CheckVersion();
      return made;
    }();
    return *nccl;
  }

  absl::Status CheckVersion() {
    RETURN_IF_ERROR(library.status());
    RETURN_IF_ERROR(Try(ncclGetVersion, &version));
    if (version >= kOldestNccl) return absl::OkStatus();
    return Unavailable("NCCL ", NcclVersionText(version), " is older than ", NcclVersionText(kOldestNccl),
                       ".");
  }

  template <typename Signature, typename... Arguments>
  absl::Status Try(const Function<Signature>& function, Arguments... arguments) const {
    return Explain(function.name(), function(arguments...));
  }

  absl::Status Explain(const char* call, ncclResult_t result) const {
    if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
    const char* last = ncclGetLastError(nullptr);  // It is the process's, whatever the communicator.
    const std::string detail = last == nullptr || *last == '\0' ? "" : ": " + Clipped(last, 300);
    return Unavailable(call, " failed: ", ncclGetErrorString(result), detail, ".");
  }

  Library library{"NCCL", "WEIGHTSYNC_NCCL_LIBRARY", "libnccl.so.2"};
  absl::Status status;
  int version = 0;

  WEIGHTSYNC_FUNCTION(ncclGetVersion);
  WEIGHTSYNC_FUNCTION(ncclGetErrorString);
  WEIGHTSYNC_FUNCTION(ncclGetLastError);
  WEIGHTSYNC_FUNCTION(ncclGetUniqueId);
  WEIGHTSYNC_FUNCTION(ncclCommInitRankConfig);
  WEIGHTSYNC_FUNCTION(ncclCommGetAsyncError);
  WEIGHTSYNC_FUNCTION(ncclCommAbort);
  WEIGHTSYNC_FUNCTION(ncclGroupStart);
  WEIGHTSYNC_FUNCTION(ncclGroupEnd);
  WEIGHTSYNC_FUNCTION(ncclSend);
  WEIGHTSYNC_FUNCTION(ncclRecv);
};

class NcclCommunicator final : public Communicator {
 public:
  explicit NcclCommunicator(Stream& stream) : stream_(stream) {}

  // Never ncclCommDestroy, which may wait for a peer that is gone.
  ~NcclCommunicator() override {
    stream_.Enter();
    if (communicator_ != nullptr) nccl_.ncclCommAbort(communicator_);
  }

  absl::Status Join(const ncclUniqueId& id, int rank, int ranks) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.minCTAs = 1;
    config.maxCTAs = kMostChannels;
    config.nChannelsPerNetPeer = kMostChannels;  // A pair of ranks would otherwise use only two.
    stream_.Enter();
    return nccl_.Try(nccl_.ncclCommInitRankConfig, &communicator_, ranks, id, rank, &config);
  }

  absl::StatusOr<bool> Ready() override {
    ncclResult_t state = ncclSuccess;
    RETURN_IF_ERROR(nccl_.Try(nccl_.ncclCommGetAsyncError, communicator_, &state));
    RETURN_IF_ERROR(nccl_.Explain("NCCL", state));
    return state == ncclSuccess;
  }

  absl::Status Post(std::span<const Transfer> transfers) override {
    auto* const stream = static_cast<cudaStream_t>(stream_.Enter());
    RETURN_IF_ERROR(nccl_.Try(nccl_.ncclGroupStart));
    absl::Status status;
    for (const auto& [direction, peer, data, bytes] : transfers) {
      status.Update(direction == Transfer::kSend
                        ? nccl_.Try(nccl_.ncclSend, data, bytes, ncclUint8, peer, communicator_, stream)
                        : nccl_.Try(nccl_.ncclRecv, data, bytes, ncclUint8, peer, communicator_, stream));
    }
    // The thread stays inside the group until this is called, even after an error.
    status.Update(nccl_.Try(nccl_.ncclGroupEnd));
    return status;
  }

 private:
  const Nccl& nccl_ = Nccl::Get();
  Stream& stream_;
  ncclComm_t communicator_ = nullptr;
};

}  // namespace

absl::StatusOr<std::string> NcclVersion() {
  RETURN_IF_ERROR(Nccl::Get().status);
  return NcclVersionText(Nccl::Get().version);
}

absl::StatusOr<std::string> NewNcclId(Stream& stream) {
  const Nccl& nccl = Nccl::Get();
  RETURN_IF_ERROR(nccl.status);
  stream.Enter();  // Or the first call may make a context on device 0.
  ncclUniqueId id{};
  RETURN_IF_ERROR(nccl.Try(nccl.ncclGetUniqueId, &id));
  return std::string(id.internal, sizeof(id.internal));
}

absl::StatusOr<std::unique_ptr<Communicator>> JoinNccl(Stream& stream, const std::string& id, int rank,
                                                       int ranks) {
  RETURN_IF_ERROR(Nccl::Get().status);
  // This variable would override the config, and a peer that never joins would then trip the watchdog.
  const char* blocking = std::getenv("NCCL_COMM_BLOCKING");  // NOLINT(concurrency-mt-unsafe)
  if (blocking != nullptr && std::strtol(blocking, nullptr, 0) == 1)
    return Unavailable("NCCL_COMM_BLOCKING is 1, which leaves NCCL no deadlines. Unset it for the agent.");
  ncclUniqueId parsed{};
  if (id.size() != sizeof(parsed.internal)) return Unavailable("the peer's NCCL id is malformed.");
  std::memcpy(parsed.internal, id.data(), id.size());
  auto communicator = std::make_unique<NcclCommunicator>(stream);
  RETURN_IF_ERROR(communicator->Join(parsed, rank, ranks));
  return communicator;
}

}  // namespace weightsync::device
