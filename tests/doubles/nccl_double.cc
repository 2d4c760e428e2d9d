// NCCL's double: communicators, and groups of sends and receives on the streams of the driver's double.

#include <nccl.h>
#include <sys/random.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>
#include <thread>
#include <utility>

#include "tests/doubles/driver.h"
#include "tests/doubles/nccl_mesh.h"

namespace cuda_double {
namespace {

constexpr uint64_t kIdMagic = 0x656c62756f646c63;
constexpr unsigned kConfigMagic = 0xcafebeef;

struct UniqueId {
  uint64_t magic;
  uint64_t token;
};

struct Operation {
  std::shared_ptr<const Mapping> mapping;
  std::byte* host;
  uint64_t bytes;
};

// Operations of one peer and direction run in order, and all others at the same time.
struct Route {
  bool operator<(const Route& other) const {
    return std::pair(peer, sends) < std::pair(other.peer, other.sends);
  }

  int peer;
  bool sends;
};

struct Group {
  ncclComm_t communicator = nullptr;
  CUstream stream = nullptr;
  std::map<Route, std::vector<Operation>> routes;
};

struct Communicator {
  Communicator(uint64_t token, const Mesh::Member& self) : mesh(token, self) {}

  // Runs one background step, and keeps its failure for ncclCommGetAsyncError.
  bool Attempt(const char* subject, const std::function<void()>& step) {
    try {
      const std::string fault = FaultOf(subject);
      if (fault == "stall") Linger(subject, fault, [this] { return mesh.closed(); });
      if (fault == "fail") throw Refusal{ncclSystemError};
      if (!mesh.closed()) step();
      return true;
    } catch (const Refusal& refusal) {
      if (!mesh.closed()) Report("nccl", subject, refusal);
      error = static_cast<ncclResult_t>(refusal.result);
      return false;
    }
  }

  void Carry(const Route& route, const std::vector<Operation>& operations) {
    const bool corrupt = FaultOf("nccl-transfer") == "corrupt";
    for (const auto& [mapping, host, bytes] : operations) {
      if (route.sends && corrupt) {
        std::vector<std::byte> wrong(host, host + bytes);
        if (bytes > 0) wrong[0] ^= std::byte{1};
        mesh.Send(route.peer, wrong.data(), bytes);
      } else if (route.sends) {
        mesh.Send(route.peer, host, bytes);
      } else {
        mesh.Receive(route.peer, host, bytes);
        // Another bit than a sender's, so that the fault shows at either end and at both.
        if (corrupt && bytes > 0) host[0] ^= std::byte{2};
      }
      Require(mapping->mapped, ncclUnhandledCudaError, "a buffer was unmapped while it was in use");
      Count(route.sends ? "nccl_sent_bytes" : "nccl_received_bytes", static_cast<int64_t>(bytes));
    }
  }

  // On the stream. Like NCCL's kernels, after an error it holds the stream until the abort.
  void RunGroup(const Group& group) {
    std::vector<std::thread> threads;
    threads.reserve(group.routes.size());
    for (const auto& route : group.routes)
      threads.emplace_back([&] { Attempt("nccl-transfer", [&] { Carry(route.first, route.second); }); });
    for (std::thread& thread : threads) thread.join();
    while (error != ncclSuccess && !mesh.closed()) usleep(1000);
  }

  Mesh mesh;
  std::atomic<bool> joined = false;
  std::atomic<ncclResult_t> error = ncclSuccess;
  // Guarded by DriverMutex. A group reaches its stream only at the second poll, so that code which does not
  // wait for that finds the stream idle and the bytes missing.
  std::shared_ptr<const Group> posted;
  bool polled = false;
};

struct Communicators : Handles<ncclComm_t, Communicator> {
  std::set<std::pair<uint64_t, int>> used;  // Ids with their ranks.
};

thread_local int group_depth = 0;
thread_local Group open_group;
std::atomic<const char*> last_error = "";

std::shared_ptr<Communicator> CommunicatorOf(ncclComm_t handle) {
  return Lasting<Communicators>().Find(handle, ncclInvalidArgument,
                                       "the communicator was aborted, or never made");
}

ncclResult_t NcclCall(const char* name, const std::function<ncclResult_t()>& body) {
  try {
    const std::lock_guard lock(DriverMutex());
    return body();
  } catch (const Refusal& refusal) {
    Report("nccl", name, refusal);
    if (refusal.violation != nullptr) last_error = refusal.violation;
    return static_cast<ncclResult_t>(refusal.result);
  }
}

// Gives a refusal by the driver's double an NCCL result.
template <typename Body>
auto AskDriver(const Body& body) {
  try {
    return body();
  } catch (const Refusal& refusal) {
    throw Refusal{ncclUnhandledCudaError, refusal.violation};
  }
}

ncclResult_t PostGroup() {
  const auto group = std::make_shared<Group>(std::exchange(open_group, {}));
  if (group->communicator == nullptr) return ncclSuccess;
  const std::shared_ptr<Communicator> communicator = CommunicatorOf(group->communicator);
  const auto own = [&](bool sends) {
    const auto found = group->routes.find({communicator->mesh.self().rank, sends});
    return found == group->routes.end() ? 0 : found->second.size();
  };
  Require(own(true) == own(false), ncclInvalidUsage, "a rank's send to itself has no receive in its group");
  Count("nccl_groups", 1);
  communicator->posted = group;
  communicator->polled = false;
  return ncclInProgress;
}

ncclResult_t AddOperation(const Route& route, const void* buffer, size_t count, ncclDataType_t type,
                          ncclComm_t handle, CUstream stream) {
  const std::shared_ptr<Communicator> communicator = CommunicatorOf(handle);
  const Mesh::Member& self = communicator->mesh.self();
  if (communicator->error != ncclSuccess) return communicator->error;
  Require(communicator->joined && communicator->posted == nullptr, ncclInvalidArgument,
          "the communicator is still in progress");
  Require(route.peer >= 0 && route.peer < self.ranks, ncclInvalidArgument, "there is no such peer");
  Require(type == ncclUint8 || type == ncclInt8, ncclInvalidArgument, "the double carries only bytes");
  Require(AskDriver([&] { return OwnerOf(stream).device; }) == self.device, ncclInvalidArgument,
          "the stream is not on the communicator's device");
  Require(open_group.communicator == nullptr ||
              (open_group.communicator == handle && open_group.stream == stream),
          ncclInvalidUsage, "the double takes one communicator and one stream in a group");
  const auto address = reinterpret_cast<uint64_t>(buffer);
  const std::shared_ptr<const Mapping> mapping =
      Reach(address, count, self.device, route.sends ? Access::kRead : Access::kWrite, ncclInvalidArgument);
  Require(mapping->device == self.device, ncclInvalidArgument,
          "the buffer is not on the communicator's device");
  open_group.communicator = handle;
  open_group.stream = stream;
  open_group.routes[route].push_back({mapping, mapping->HostAddress(address), count});
  return group_depth == 0 ? PostGroup() : ncclSuccess;
}

uint64_t HostHash() {
  const char* host = std::getenv("NCCL_HOSTID");  // NOLINT(concurrency-mt-unsafe)
  return std::hash<std::string_view>()(host != nullptr ? host : "");
}

// As NCCL does, it says so only at the level INFO, and on stdout only if it is given no file.
void LogNetwork(int device) {
  const auto setting = [](const char* name) {
    const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
    return std::string_view(value != nullptr ? value : "");
  };
  const std::string_view subsystems = setting("NCCL_DEBUG_SUBSYS");
  if (setting("NCCL_DEBUG") != "INFO" || !setting("NCCL_DEBUG_FILE").empty()) return;
  if (!subsystems.empty() && subsystems.find("INIT") == std::string_view::npos) return;
  const std::string network = FaultOf("nccl-network");
  std::printf("double:%d:%d [%d] NCCL INFO Using network %s\n", getpid(), gettid(), device,
              network.empty() ? "IB" : network.c_str());
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr const char* kTexts[] = {"no error",
                                    "unhandled cuda error",
                                    "unhandled system error",
                                    "internal error",
                                    "invalid argument",
                                    "invalid usage",
                                    "remote process exited or there was a network error",
                                    "NCCL operation in progress"};
  return static_cast<size_t>(result) < std::size(kTexts) ? kTexts[result] : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  UniqueId id{kIdMagic};
  if (getrandom(&id.token, sizeof(id.token), 0) != sizeof(id.token)) return ncclSystemError;
  *uniqueId = {};
  std::memcpy(uniqueId->internal, &id, sizeof(id));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  return NcclCall(__func__, [&] {
    *comm = nullptr;
    Require(config != nullptr && config->magic == kConfigMagic, ncclInvalidArgument,
            "the config does not come from NCCL_CONFIG_INITIALIZER");
    Require(config->blocking == 0, ncclInvalidArgument, "a blocking communicator cannot be aborted safely");
    Require(rank >= 0 && rank < nranks, ncclInvalidArgument, "there is no such rank");
    Require(group_depth == 0, ncclInvalidUsage, "the double makes no communicator in a group");
    const int device = AskDriver([] { return CurrentContext().device; });
    UniqueId id{};
    std::memcpy(&id, commId.internal, sizeof(id));
    if (id.magic != kIdMagic) return ncclSystemError;
    Require(Lasting<Communicators>().used.emplace(id.token, rank).second, ncclInvalidUsage,
            "the id has been used before");

    LogNetwork(device);
    const auto communicator =
        std::make_shared<Communicator>(id.token, Mesh::Member{rank, nranks, device, HostHash()});
    std::thread([communicator] {
      communicator->joined = communicator->Attempt("nccl-init", [&] { communicator->mesh.Join(); });
    }).detach();
    *comm = Lasting<Communicators>().Add(communicator);
    Count("communicators", 1);
    return ncclInProgress;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  return NcclCall(__func__, [&] {
    const std::shared_ptr<Communicator> communicator = CommunicatorOf(comm);
    if (communicator->posted != nullptr && std::exchange(communicator->polled, true)) {
      const std::shared_ptr<const Group> group = std::exchange(communicator->posted, nullptr);
      AskDriver(
          [&] { Enqueue(group->stream, "NCCL", [communicator, group] { communicator->RunGroup(*group); }); });
    }
    const bool settled = communicator->joined && communicator->posted == nullptr;
    const ncclResult_t error = communicator->error;
    *asyncError = error != ncclSuccess || settled ? error : ncclInProgress;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (FaultOf(__func__) == "hang") Linger(__func__, "hang");
  return NcclCall(__func__, [&] {
    if (comm == nullptr) return ncclSuccess;
    CommunicatorOf(comm)->mesh.Close();
    Lasting<Communicators>().live.erase(comm);
    Count("communicators", -1);
    return ncclSuccess;
  });
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return NcclCall(__func__, [&] {
    Require(group_depth > 0, ncclInvalidUsage, "no group has been started");
    return --group_depth == 0 ? PostGroup() : ncclSuccess;
  });
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return NcclCall(__func__, [&] {
    return AddOperation({peer, true}, sendbuff, count, datatype, comm, stream);
  });
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return NcclCall(__func__, [&] {
    return AddOperation({peer, false}, recvbuff, count, datatype, comm, stream);
  });
}

}  // extern "C"
}  // namespace cuda_double
