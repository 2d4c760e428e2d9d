#include "agent/coordinator/recovery.h"

#include <algorithm>

#include "common/protocol.h"

namespace weightsync::coordinator {
namespace {

// Nodes reconnect within half a second, and then their ranks' layouts must cross.
constexpr std::chrono::seconds kRecoveryPatience(5);

bool IsSound(const pb::CommitRecord& record) {
  const auto listed = [&](uint32_t node) { return node < static_cast<uint32_t>(record.nodes_size()); };
  return record.version() != 0 && record.version() <= kMaxVersion && !record.node_of_rank().empty() &&
         std::ranges::all_of(record.node_of_rank(), listed);
}

}  // namespace

void Recovery::Attach(ConnectionId connection, const pb::NodeHello& hello, const Spec& spec, Time now) {
  nodes_[connection] = {hello.node(), {hello.opened().begin(), hello.opened().end()}};
  const pb::CommitRecord& record = hello.commit();
  const uint64_t highest = records_.empty() ? 0 : records_.front().version();
  if (!IsSound(record) || record.version() < highest) return;
  if (record.version() > highest) {
    records_.clear();
    until_ = now + std::min<Duration>(kRecoveryPatience, spec.timeout / 2);
  }
  if (std::ranges::find(records_, record.incarnation(), &pb::CommitRecord::incarnation) == records_.end())
    records_.push_back(record);
}

void Recovery::NoteRelease() {
  Forget();
  for (auto& [connection, node] : nodes_) node.opened.clear();
}

Recovery::Kept Recovery::IsKept(const pb::CommitRecord& record) const {
  std::map<std::string_view, const Node*> attached;
  for (const auto& [connection, node] : nodes_) attached[node.address] = &node;
  Kept kept = Kept::kYes;
  for (const std::string& address : record.nodes()) {
    const auto node = attached.find(address);
    if (node == attached.end()) {
      kept = Kept::kUnknown;
      continue;
    }
    const auto opened = node->second->opened.find(record.version());
    if (opened == node->second->opened.end() || opened->second != record.incarnation()) return Kept::kNo;
  }
  return kept;
}

void Recovery::Advance(SyncState& sync, Time now) {
  sync.recovering = false;
  for (const pb::CommitRecord& record : records_) {
    if (record.version() <= sync.committed()) return;
    const Kept kept = IsKept(record);
    const Plans* plans = sync.upcoming.get();
    if (kept == Kept::kNo || (plans != nullptr && plans->key() != record.plans_key())) continue;
    if (kept == Kept::kUnknown || plans == nullptr) {
      sync.recovering = now < until_;
    } else if (plans->trainer().ok() && std::cmp_equal(plans->trainer()->ranks, record.node_of_rank_size())) {
      sync.commit = {record, sync.upcoming, now};
      sync.recovering = false;
      ++sync.source_changes;
    }
  }
}

}  // namespace weightsync::coordinator
