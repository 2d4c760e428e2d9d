#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <memory>
#include <string>

#include "agent/device/library.h"

namespace weightsync::transport::rdma {

// The library, loaded at run time. Its other functions are inline, and go through its objects' tables.
class Libfabric {
 public:
  // The first call takes up to seconds, as every provider looks for its devices.
  static absl::StatusOr<const Libfabric*> Load();

  // The ways to read remote memory that the library's settings allow, its favourite first. With a `host`,
  // only those of `provider` that listen at that IP address.
  absl::StatusOr<std::shared_ptr<fi_info>> Query(const std::string& provider = "",
                                                 const std::string& host = "") const;
  // Is OK unless `result` is negative. `action` follows "cannot" in the error.
  absl::Status Check(int64_t result, absl::string_view action) const;
  std::string version() const;

 private:
  template <typename Signature>
  using Function = device::Function<Signature>;

  Libfabric() = default;

  device::Library library{"libfabric", "WEIGHTSYNC_FABRIC_LIBRARY", "libfabric.so.1"};
  // Later versions only add fields to the structures, and none of those is used here.
  WEIGHTSYNC_VERSIONED_FUNCTION(fi_getinfo, "FABRIC_1.3");
  WEIGHTSYNC_VERSIONED_FUNCTION(fi_dupinfo, "FABRIC_1.3");
  WEIGHTSYNC_VERSIONED_FUNCTION(fi_freeinfo, "FABRIC_1.3");
  WEIGHTSYNC_VERSIONED_FUNCTION(fi_strerror, "FABRIC_1.0");
  WEIGHTSYNC_VERSIONED_FUNCTION(fi_version, "FABRIC_1.0");

 public:
  WEIGHTSYNC_VERSIONED_FUNCTION(fi_fabric, "FABRIC_1.1");
};

struct CloseFid {
  template <typename Object>
  void operator()(Object* object) const {
    fi_close(&object->fid);
  }
};
// Owns one of the library's objects.
template <typename Object>
using Fid = std::unique_ptr<Object, CloseFid>;

// Empty if the variable is not set.
std::string Setting(const std::string& variable);
// Sets the variables that the user has not. The process must have only one thread.
void SetDefaultSettings();

}  // namespace weightsync::transport::rdma
