#include "agent/sync/coordinator/recovery.h"

#include <algorithm>

#include "common/protocol.h"

namespace weightsync {
namespace {

// Nodes reconnect within half a second, and then their ranks' layouts must cross.
constexpr std::chrono::seconds kRecoveryPatience(5);

bool IsSound(const pb::CommitRecord& record) {
  const auto listed = [&](uint32_t node) { return node < static_cast<uint32_t>(record.nodes_size()); };
  return record.version() != 0 && record.version() <= kMaxVersion && !record.node_of_rank().empty() &&
         std::ranges::all_of(record.node_of_rank(), listed);
}

Commit CommitOf(const pb::CommitRecord& record, std::shared_ptr<Plans> plans, Time now) {
  Commit commit{.version = record.version(),
                .incarnation = record.incarnation(),
                .step = record.has_step() ? std::optional(record.step()) : std::nullopt,
                .delta = record.delta(),
                .whole = record.whole(),
                .reason = record.reason(),
                .plans = std::move(plans),
                .wire_bytes = record.wire_bytes(),
                .at = now,
                .previous = record.previous(),
                .base_version = record.base_version(),
                .frozen = record.frozen(),
                .marked = record.marked(),
                .stored = record.stored(),
                .adapter = record.adapter(),
                .unshared_key = record.unshared_key(),
                .copies_differ = record.copies_differ()};
  for (uint32_t node : record.node_of_rank()) commit.nodes.push_back(record.nodes(static_cast<int>(node)));
  return commit;
}

}  // namespace

pb::CommitRecord RecordOf(const Commit& commit) {
  pb::CommitRecord record;
  record.set_version(commit.version);
  record.set_incarnation(commit.incarnation);
  record.set_plans_key(commit.plans->key());
  std::map<std::string, uint32_t> numbers;
  for (const std::string& node : commit.nodes) {
    const auto [number, added] = numbers.try_emplace(node, numbers.size());
    if (added) record.add_nodes(node);
    record.add_node_of_rank(number->second);
  }
  if (commit.step) record.set_step(*commit.step);
  record.set_delta(commit.delta);
  record.set_whole(commit.whole);
  record.set_reason(commit.reason);
  record.set_wire_bytes(commit.wire_bytes);
  record.set_previous(commit.previous);
  record.set_base_version(commit.base_version);
  record.set_frozen(commit.frozen);
  record.set_marked(commit.marked);
  record.set_stored(commit.stored);
  record.set_adapter(commit.adapter);
  record.set_unshared_key(commit.unshared_key);
  record.set_copies_differ(commit.copies_differ);
  return record;
}

void Recovery::Attach(LinkId link, const pb::NodeHello& hello, const Spec& spec, Time now) {
  nodes_[link] = {hello.node(), {hello.opened().begin(), hello.opened().end()}};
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
  for (auto& [link, node] : nodes_) node.opened.clear();
}

Recovery::Kept Recovery::IsKept(const pb::CommitRecord& record) const {
  std::map<std::string_view, const Node*> attached;
  for (const auto& [link, node] : nodes_) attached[node.address] = &node;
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

void Recovery::Advance(Board& board, Time now) {
  board.recovering = false;
  for (const pb::CommitRecord& record : records_) {
    if (record.version() <= board.committed()) return;
    const Kept kept = IsKept(record);
    const Plans* plans = board.upcoming.get();
    if (kept == Kept::kNo || (plans != nullptr && plans->key() != record.plans_key())) continue;
    if (kept == Kept::kUnknown || plans == nullptr) {
      board.recovering = now < until_;
    } else if (plans->trainer().ok() && std::cmp_equal(plans->trainer()->ranks, record.node_of_rank_size())) {
      board.commit = CommitOf(record, board.upcoming, now);
      board.copies_differ = record.copies_differ();
      board.recovering = false;
      ++board.supply;
    }
  }
}

}  // namespace weightsync
