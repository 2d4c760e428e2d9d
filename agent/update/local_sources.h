#pragma once

// The sources of pieces that only a node's own engine ranks can use.

#include "agent/audit/snapshot.h"
#include "agent/publish/piece_server.h"
#include "agent/update/piece_table.h"

namespace weightsync::update {

// What this node holds of its own trainer ranks: their deltas, or loans from their store.
class StoreSource final : public PieceSource {
 public:
  // `self` is this node's address.
  StoreSource(const publish::PieceServer& server, const std::string& self) : server_(server), self_(self) {}

  absl::Status Describe(Search& search, std::span<distribute::ManifestRequest* const> requests) override;
  absl::Status Get(Search& search, Requests requests, Handler handler) override;

 private:
  const publish::PieceServer& server_;
  const std::string& self_;
};

// Has this node's trainer ranks read pieces into buffers that the engine rank maps too, so that the agent
// copies nothing. It has none while the trainer is not inside a call, or with no room for the buffers.
class LiveSource final : public PieceSource {
 public:
  // The handler adds the engine's writes to `pass`, whose slots have `slot_bytes`.
  LiveSource(const publish::PieceServer& server, const std::string& self, Account account, Pass& pass,
             int64_t slot_bytes)
      : server_(server), self_(self), account_(std::move(account)), pass_(pass), slot_bytes_(slot_bytes) {}

  absl::Status Get(Search& search, Requests requests, Handler handler) override;

 private:
  const publish::PieceServer& server_;
  const std::string& self_;
  const Account account_;
  Pass& pass_;
  const int64_t slot_bytes_;
};

// What an engine held before the checker scrambled it, where that has the trainer's fingerprint.
class AuditSnapshotSource final : public PieceSource {
 public:
  // It adds the pieces that it gives to `count`.
  AuditSnapshotSource(const audit::Snapshot* snapshot, const HostKernels& kernels, const PieceTable& table,
                      int64_t& count)
      : snapshot_(snapshot), kernels_(kernels), table_(table), count_(count) {}

  absl::Status Get(Search& search, Requests requests, Handler handler) override;

 private:
  const audit::Snapshot* const snapshot_;  // May be null.
  const HostKernels& kernels_;
  const PieceTable& table_;
  int64_t& count_;
};

}  // namespace weightsync::update
