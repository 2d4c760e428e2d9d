#include "agent/transport/rdma/rail.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <sys/socket.h>

#include <atomic>
#include <filesystem>
#include <random>
#include <thread>

#include "absl/strings/numbers.h"
#include "common/clock.h"
#include "common/descriptor.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

namespace weightsync::transport::rdma {
namespace {

// Verbs does not notice an overrun queue, and under rxm each peer has a smaller one than the provider
// reports.
constexpr size_t kQueueSize = 256;
constexpr int kReadsForEachPeer = 16;

// Calls a function that makes one of the library's objects through its argument.
template <typename Object, typename Make>
int OpenInto(Fid<Object>& owner, Make make) {
  Object* object = nullptr;
  const int result = make(&object);
  if (result == 0) owner.reset(object);
  return result;
}

ssize_t ReadCompletions(fid_cq* queue, std::span<fi_cq_entry> entries) {
#ifdef __SANITIZE_ADDRESS__
  // The tcp provider accepts connections in this call, and leaks one that is half made when its endpoint
  // closes.
  const __lsan::ScopedDisabler not_ours;
#endif
  return fi_cq_read(queue, entries.data(), entries.size());
}

uint64_t NextRailNumber() {
  static std::atomic<uint64_t> last = 0;  // An arena's key zero is CUDA's.
  return ++last;
}

// A key is all that a reader needs, so it must not be easy to guess.
uint64_t RandomKey(size_t key_bytes) {
  std::random_device source;
  const uint64_t most = key_bytes == 0 || key_bytes >= 8 ? FI_KEY_NOTAVAIL - 1 : (1ULL << 8 * key_bytes) - 1;
  return std::uniform_int_distribution<uint64_t>(0, most)(source);
}

// The provider does not show its sockets, so they are found by the address that they are connected to.
void EndStreamsFrom(const std::string& address) {
  std::error_code error;
  for (std::filesystem::directory_iterator each("/proc/self/fd", error), end; each != end;
       each.increment(error)) {
    int number = 0;
    sockaddr_storage peer{};
    const auto is_peers = [&](int socket) {
      socklen_t size = sizeof(peer);
      return getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &size) == 0 &&
             address == std::string_view(reinterpret_cast<const char*>(&peer), size);
    };
    if (!absl::SimpleAtoi(each->path().filename().string(), &number) || !is_peers(number)) continue;
    // Another thread may close that number, and open something else under it.
    if (const Descriptor held(dup(number)); is_peers(held.get())) shutdown(held.get(), SHUT_RD);
  }
}

}  // namespace

// A registration must close before its arena is unmapped, on any thread, and before its domain closes. This
// closes it at whichever comes first.
class Rail::Registry : public std::enable_shared_from_this<Registry> {
 public:
  struct Entry {
    Region region;
    std::span<std::byte> arena;
  };

  std::shared_ptr<const Entry> Add(Fid<fid_mr> registration, const Entry& value) {
    auto* const entry = new Entry(value);
    absl::MutexLock lock(&mutex_);
    open_[entry] = std::move(registration);
    return {entry, [self = shared_from_this()](const Entry* dropped) {
              absl::MutexLock close(&self->mutex_);
              self->open_.erase(dropped);
              delete dropped;
            }};
  }
  void CloseAll() {
    absl::MutexLock lock(&mutex_);
    open_.clear();
  }

 private:
  absl::Mutex mutex_;
  std::map<const Entry*, Fid<fid_mr>> open_ ABSL_GUARDED_BY(mutex_);
};

int64_t Rail::Footprint(const Device& device) {
  // Other providers do not say, and this allows them a packet of 16 KiB for each place in four queues.
  if (!device.provider().ends_with("ofi_rxm")) return 4 * kQueueSize * (16 << 10);
  // rxm has two pools of 1,024 buffers, each with a header, and its completion queue.
  int64_t buffer = 0;
  if (!absl::SimpleAtoi(Setting("FI_OFI_RXM_BUFFER_SIZE"), &buffer)) buffer = 16 << 10;
  return 2 * 1024 * (std::clamp<int64_t>(buffer, 0, INT32_MAX) + 768) + (2 << 20);
}

Rail::Rail(Device device, Role role)
    : device_(std::move(device)),
      role_(role),
      number_(NextRailNumber()),
      registry_(std::make_shared<Registry>()) {}

absl::StatusOr<std::unique_ptr<Rail>> Rail::Open(Device device, Role role) {
  // Providers size their pools by these.
  for (size_t* size : {&device.info->tx_attr->size, &device.info->rx_attr->size})
    *size = std::clamp<size_t>(*size, 1, kQueueSize);
  std::unique_ptr<Rail> rail(new Rail(std::move(device), role));
  RETURN_IF_ERROR(rail->OpenEndpoint());
  return rail;
}

absl::Status Rail::OpenCompletionQueue() {
  fi_cq_attr wanted{.size = 2 * kQueueSize, .format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_FD};
  const auto open = [&](fid_cq** out) { return fi_cq_open(domain_.get(), &wanted, out, nullptr); };
  if (OpenInto(completions_, open) == 0 && fi_control(&completions_->fid, FI_GETWAIT, &wait_descriptor_) == 0)
    return absl::OkStatus();
  wait_descriptor_ = -1;
  wanted.wait_obj = FI_WAIT_NONE;
  return Check(OpenInto(completions_, open), "open a completion queue");
}

absl::Status Rail::OpenEndpoint() {
  fi_info* const info = device_.info.get();
  const auto fabric = [&](fid_fabric** out) {
    return device_.fabric->fi_fabric(info->fabric_attr, out, nullptr);
  };
  RETURN_IF_ERROR(Check(OpenInto(fabric_, fabric), "open the fabric"));
  const auto domain = [&](fid_domain** out) { return fi_domain(fabric_.get(), info, out, nullptr); };
  RETURN_IF_ERROR(Check(OpenInto(domain_, domain), "open a domain"));
  RETURN_IF_ERROR(OpenCompletionQueue());
  fi_av_attr table{.type = info->domain_attr->av_type};
  const auto addresses = [&](fid_av** out) { return fi_av_open(domain_.get(), &table, out, nullptr); };
  RETURN_IF_ERROR(Check(OpenInto(addresses_, addresses), "open an address vector"));
  const auto endpoint = [&](fid_ep** out) { return fi_endpoint(domain_.get(), info, out, nullptr); };
  RETURN_IF_ERROR(Check(OpenInto(endpoint_, endpoint), "open an endpoint"));

  // EFA aborts the process if it has an error and no such queue. A provider that refuses one has no use for
  // it.
  fi_eq_attr queue{.size = kQueueSize, .wait_obj = FI_WAIT_UNSPEC};
  const auto events = [&](fid_eq** out) { return fi_eq_open(fabric_.get(), &queue, out, nullptr); };
  if (OpenInto(events_, events) == 0 && fi_ep_bind(endpoint_.get(), &events_->fid, 0) != 0) events_.reset();
  RETURN_IF_ERROR(Check(fi_ep_bind(endpoint_.get(), &addresses_->fid, 0), "bind an address vector"));
  RETURN_IF_ERROR(Check(fi_ep_bind(endpoint_.get(), &completions_->fid, FI_TRANSMIT | FI_RECV),
                        "bind a completion queue"));
  RETURN_IF_ERROR(Check(fi_enable(endpoint_.get()), "enable an endpoint"));

  char name[256] = {};
  size_t length = sizeof name;
  RETURN_IF_ERROR(Check(fi_getname(&endpoint_->fid, name, &length), "name an endpoint"));
  address_.assign(name, length);
  return absl::OkStatus();
}

// libfabric 1.17's tcp provider crashes if an endpoint closes while a read is half received, as it reports
// that read twice. It fails one properly at the end of a stream.
void Rail::FailReadsOnSockets() {
  constexpr std::chrono::seconds kLongestDrain(1);
  for (const auto& [address, peer] : peers_) {
    if (peer->reads > 0) EndStreamsFrom(address);
  }
  for (const auto& [context, operation] : operations_) operation->read.finished = [](const absl::Status&) {};
  for (const Time end = Clock::now() + kLongestDrain;
       !operations_.empty() && Clock::now() < end && Poll().ok();)
    std::this_thread::yield();
}

Rail::~Rail() {
  if (!operations_.empty() && device_.provider() == "tcp;ofi_rxm") FailReadsOnSockets();
  // An endpoint cannot close while registrations are bound to it.
  if (Needs(FI_MR_ENDPOINT)) registry_->CloseAll();
  if (endpoint_ != nullptr && fi_close(&endpoint_.release()->fid) != 0) {
    // The device may still be at work, so its buffers are never freed.
    new (std::nothrow) auto(std::pair(std::move(operations_), std::move(kept_)));
  }
  registry_->CloseAll();
}

int64_t Rail::largest_read() const {
  return static_cast<int64_t>(std::clamp<size_t>(device_.info->ep_attr->max_msg_size, 1, INT32_MAX));
}

absl::StatusOr<Fid<fid_mr>> Rail::RegisterRange(std::span<std::byte> range) {
  const uint64_t access = role_ == Role::kIsRead ? FI_REMOTE_READ : FI_READ;
  const uint64_t key = Needs(FI_MR_PROV_KEY) ? 0 : RandomKey(device_.info->domain_attr->mr_key_size);
  const auto make = [&](fid_mr** out) {
    return fi_mr_reg(domain_.get(), range.data(), range.size(), access, 0, key, 0, out, nullptr);
  };
  Fid<fid_mr> registration;
  RETURN_IF_ERROR(Check(OpenInto(registration, make), "register memory"));
  if (Needs(FI_MR_ENDPOINT)) {
    RETURN_IF_ERROR(Check(fi_mr_bind(registration.get(), &endpoint_->fid, 0), "bind registered memory"));
    RETURN_IF_ERROR(Check(fi_mr_enable(registration.get()), "enable registered memory"));
  }
  return registration;
}

absl::StatusOr<Region> Rail::Register(const Bytes& buffer, int64_t bytes) {
  const auto make = [this](std::span<std::byte> arena) -> memory::Registration {
    ASSIGN_OR_RETURN(Fid<fid_mr> made, RegisterRange(arena));
    const uint64_t address = Needs(FI_MR_VIRT_ADDR) ? reinterpret_cast<uintptr_t>(arena.data()) : 0;
    const Region region{fi_mr_desc(made.get()), address, fi_mr_key(made.get())};
    return registry_->Add(std::move(made), {region, arena});
  };
  ASSIGN_OR_RETURN(const std::shared_ptr<const void> found, memory::RegisterArena(buffer, number_, make));
  const auto* const entry = static_cast<const Registry::Entry*>(found.get());
  const int64_t offset = entry == nullptr ? 0 : buffer.get() - entry->arena.data();
  if (entry == nullptr || bytes > std::ssize(entry->arena) - offset)
    return Unavailable("a batch of ", bytes, " bytes does not lie in a buffer that RDMA can register.");
  return Region{entry->region.descriptor, entry->region.address + offset, entry->region.key};
}

absl::StatusOr<std::shared_ptr<Rail::Peer>> Rail::AddPeer(const std::string& address) {
  if (const auto known = peers_.find(address); known != peers_.end()) return known->second;
  std::erase_if(peers_, [this](const auto& entry) {
    return entry.second.use_count() == 1 && fi_av_remove(addresses_.get(), &entry.second->address, 1, 0) == 0;
  });
  // The library is not told the length. It reads to the end of a string, or as much as the family implies.
  const uint32_t format = device_.info->addr_format;
  const bool has_family = format == FI_SOCKADDR || format == FI_SOCKADDR_IN || format == FI_SOCKADDR_IN6;
  if (format != FI_ADDR_STR &&
      (address.size() != address_.size() ||
       (has_family && !address.starts_with(address_.substr(0, sizeof(sa_family_t))))))
    return Unavailable("the peer's RDMA address is of another kind than that of ", device_.name, ".");
  const auto peer = std::make_shared<Peer>();
  const int inserted = fi_av_insert(addresses_.get(), address.c_str(), 1, &peer->address, 0, nullptr);
  RETURN_IF_ERROR(Check(inserted == 0 ? -FI_EADDRNOTAVAIL : inserted, "use the peer's address"));
  return peers_[address] = peer;
}

bool Rail::HasRoom(const Peer& peer) const {
  return peer.reads < kReadsForEachPeer && operations_.size() < device_.info->tx_attr->size;
}

absl::StatusOr<bool> Rail::Start(Read read, void* descriptor) {
  auto operation = std::make_unique<Operation>(Operation{{}, std::move(read)});
  const Read& started = operation->read;
  void* const context = &operation->context;
  const ssize_t result = fi_read(endpoint_.get(), started.buffer.get() + started.offset, started.bytes,
                                 descriptor, started.peer->address, started.address, started.key, context);
  if (result == -FI_EAGAIN) return false;
  RETURN_IF_ERROR(Check(result, "start a read"));
  ++started.peer->reads;
  operations_[context] = std::move(operation);
  return true;
}

void Rail::Finish(void* context, const absl::Status& status) {
  // A provider also reports errors that belong to no read. The reads that those affect fail or time out.
  const auto operation = operations_.extract(context);
  if (operation.empty()) return;
  Read& read = operation.mapped()->read;
  --read.peer->reads;
  read.finished(status);
}

absl::StatusOr<bool> Rail::Poll() {
  fi_cq_entry entries[32];
  const ssize_t count = ReadCompletions(completions_.get(), entries);
  for (ssize_t i = 0; i < count; ++i) Finish(entries[i].op_context, absl::OkStatus());
  if (count == -FI_EAVAIL) {
    fi_cq_err_entry error{};
    const ssize_t read = fi_cq_readerr(completions_.get(), &error, 0);
    if (read == -FI_EAGAIN) return false;
    RETURN_IF_ERROR(Check(read, "read an error"));
    Finish(error.op_context, Check(-std::max(std::abs(error.err), 1), "read the peer's memory"));
  } else if (count == -FI_EAGAIN || count == 0) {
    RETURN_IF_ERROR(PollEvents());
    return false;
  } else {
    RETURN_IF_ERROR(Check(count, "read its completion queue"));
  }
  return true;
}

absl::Status Rail::PollEvents() {
  uint32_t event = 0;
  fi_eq_entry entry{};
  fi_eq_err_entry error{};
  if (events_ == nullptr || fi_eq_read(events_.get(), &event, &entry, sizeof entry, 0) != -FI_EAVAIL ||
      fi_eq_readerr(events_.get(), &error, 0) < 0)
    return absl::OkStatus();
  return Check(-std::abs(error.err), "go on with an endpoint");
}

bool Rail::ReadyToWait() const {
  fid* queue = &completions_->fid;
  return fi_trywait(fabric_.get(), &queue, 1) != -FI_EAGAIN;
}

absl::Status Rail::Check(int64_t result, absl::string_view action) const {
  if (result >= 0) return absl::OkStatus();
  return device_.fabric->Check(result,
                               absl::StrCat(action, " (", Describe(device_.provider(), {device_.name}), ")"));
}

}  // namespace weightsync::transport::rdma
