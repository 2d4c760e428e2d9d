#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "agent/memory/arena.h"
#include "agent/transport/rdma/devices.h"

namespace weightsync::transport::rdma {

// Some registered bytes.
struct Region {
  void* descriptor;  // For reading into them.
  uint64_t address;  // With `key`, for a peer to read from them.
  uint64_t key;
};

// One device's domain, endpoint and queues, which either read or are read from. Destroying it stops the
// device from touching memory, voids its keys, and only then lets go of the buffers that it holds. For one
// thread.
class Rail {
 public:
  enum class Role { kReads, kIsRead };
  // It stays in the address vector while anything holds it.
  struct Peer {
    fi_addr_t address;
    int reads = 0;
  };
  struct Read {
    std::shared_ptr<Peer> peer;
    uint64_t address;
    uint64_t key;
    Bytes buffer;
    int64_t offset;  // In `buffer`.
    int64_t bytes;
    // Runs inside Poll, and never if the rail is destroyed first.
    std::function<void(const absl::Status&)> finished;
  };

  // The most that the provider allocates or pins for a rail, apart from what is registered.
  static int64_t Footprint(const Device& device);
  static absl::StatusOr<std::unique_ptr<Rail>> Open(Device device, Role role);
  ~Rail();

  const Device& device() const { return device_; }
  const std::string& address() const { return address_; }
  int64_t largest_read() const;

  // The first call for an arena registers all of it, which is slow. Only a rail that is read lets peers in.
  absl::StatusOr<Region> Register(const Bytes& buffer, int64_t bytes);
  // `address` may be any bytes.
  absl::StatusOr<std::shared_ptr<Peer>> AddPeer(const std::string& address);
  void KeepUntilClosed(Bytes buffer) { kept_.push_back(std::move(buffer)); }

  // If not, a completion will make room.
  bool HasRoom(const Peer& peer) const;
  // False if the provider cannot take it yet, as while it connects. No event need follow when it can.
  absl::StatusOr<bool> Start(Read read, void* descriptor);
  // Lets the provider work, and finishes reads. Returns whether any finished. After a failure the rail is
  // useless.
  absl::StatusOr<bool> Poll();

  // Becomes readable when Poll has work. Negative if the provider has no such thing.
  int wait_descriptor() const { return wait_descriptor_; }
  // Must return true before each wait on that descriptor.
  bool ReadyToWait() const;

 private:
  class Registry;
  struct Operation {
    fi_context2 context;  // The provider's to use.
    Read read;
  };

  Rail(Device device, Role role);
  absl::Status OpenCompletionQueue();
  absl::Status OpenEndpoint();
  absl::StatusOr<Fid<fid_mr>> RegisterRange(std::span<std::byte> range);
  void Finish(void* context, const absl::Status& status);
  absl::Status PollEvents();
  void FailReadsOnSockets();
  absl::Status Check(int64_t result, absl::string_view action) const;
  bool Needs(int mr_mode) const { return (device_.info->domain_attr->mr_mode & mr_mode) != 0; }

  const Device device_;
  const Role role_;
  const uint64_t number_;  // No other rail in this process has had it.
  Fid<fid_fabric> fabric_;
  Fid<fid_domain> domain_;
  Fid<fid_eq> events_;
  Fid<fid_cq> completions_;
  Fid<fid_av> addresses_;
  Fid<fid_ep> endpoint_;
  const std::shared_ptr<Registry> registry_;
  std::string address_;
  int wait_descriptor_ = -1;
  std::map<std::string, std::shared_ptr<Peer>> peers_;
  std::map<void*, std::unique_ptr<Operation>> operations_;  // By the address of their contexts.
  std::vector<Bytes> kept_;
};

}  // namespace weightsync::transport::rdma
