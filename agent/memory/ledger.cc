#include "agent/memory/ledger.h"

#include <algorithm>
#include <utility>

#include "common/status.h"
#include "common/text.h"

namespace weightsync::memory {
namespace {

// Set aside for each sync: the full-sized windows of sixteen ranks, within a quarter of the node's limit.
constexpr int64_t kWindowAllowance = 144 << 20;
constexpr int64_t kShareForWindows = 4;
// A cgroup also pays for socket buffers, page tables and the heap, which no grant covers.
constexpr int64_t kShareForMargin = 32;
constexpr int64_t kLeastMargin = 32 << 20;
constexpr int64_t kLargestMargin = 1 << 30;
// The machine's margin stays above the 100 MiB at which a kubelet evicts pods by default, even when half of
// it has gone.
constexpr int64_t kLeastMachineMargin = 256 << 20;
constexpr int64_t kLargestMachineMargin = int64_t{4} << 30;
// memory.stat can take milliseconds on a large machine.
constexpr std::chrono::milliseconds kSampleLife(100);
// Evicted bytes may still be on their way to a rank or a peer.
constexpr std::chrono::seconds kLongestRelease(1);

template <typename Value>
Value Lookup(const std::map<std::string, Value>& by_sync, const std::string& sync) {
  const auto found = by_sync.find(sync);
  return found == by_sync.end() ? Value() : found->second;
}

int64_t Margin(const MachineMemory& machine) {
  return std::clamp(machine.total / kShareForMargin, kLeastMachineMargin, kLargestMachineMargin);
}

int64_t KeptFree(const MachineMemory& machine) { return machine.reserved + Margin(machine); }

// No sync goes on without it, and it is small beside a model, so it may use what is otherwise kept free.
bool IsEssential(Tag tag, Need need) {
  return need >= Need::kRequired && tag != Tag::kChecker && tag != Tag::kOffload && tag != Tag::kStore;
}

std::string Available(const MachineMemory& machine) {
  return absl::StrCat(HumanBytes(machine.available), " of ", HumanBytes(machine.total), " available, with ",
                      HumanBytes(KeptFree(machine)), " to be kept free");
}

}  // namespace

const char* ToString(Tag tag) {
  constexpr const char* kNames[] = {"window", "store", "staging", "offload", "checker", "plan", "transport"};
  return kNames[static_cast<int>(tag)];
}

void Ledger::SetLimit(const std::string& sync, std::optional<int64_t> limit) {
  absl::MutexLock lock(&mutex_);
  if (std::exchange(limits_[sync], limit) != limit) refusals_.erase(sync);
}

void Ledger::Forget(const std::string& sync) {
  absl::MutexLock lock(&mutex_);
  limits_.erase(sync);
  set_aside_.erase(sync);
  peaks_.erase(sync);
  refusals_.erase(sync);
}

std::string Ledger::Refusal(const std::string& sync) const {
  absl::MutexLock lock(&mutex_);
  return Lookup(refusals_, sync).message;
}

void Ledger::AgeRefusal(const std::string& sync) {
  absl::MutexLock lock(&mutex_);
  const auto found = refusals_.find(sync);
  if (found != refusals_.end() && std::exchange(found->second.aged, true)) refusals_.erase(found);
}

std::shared_ptr<const void> Ledger::Offer(const std::string& sync, Evictable& cache) {
  absl::MutexLock lock(&caches_mutex_);
  return {this, [this, entry = caches_.insert(caches_.end(), {sync, &cache})](const void*) {
            absl::MutexLock withdraw(&caches_mutex_);
            caches_.erase(entry);
          }};
}

bool Ledger::MakeRoom(const std::string& sync, Tag tag, int64_t bytes, Need need, Need level) {
  // Ranks ask at the same moment, so room is made for all the grants that are waiting.
  const auto lacks = [&](bool only_on_node) {
    absl::MutexLock lock(&mutex_);
    const Room room = RoomFor(sync, tag, need);
    return evicting_[sync] > (only_on_node ? room.on_node : room.least());
  };
  absl::ReleasableMutexLock caches(&caches_mutex_);
  mutex_.Lock();
  const Room before = RoomFor(sync, tag, need);
  mutex_.Unlock();
  int64_t own = 0;
  int64_t others = 0;
  for (const auto& [its_sync, cache] : caches_)
    (its_sync == sync ? own : others) += cache->EvictableBytes(its_sync == sync ? level : Need::kCopy);
  // A grant that can never fit is asked for at every version, and would empty the caches each time.
  if (bytes - own > before.in_sync || bytes - own - others > before.on_node) return false;
  bool evicted_copy = false;
  for (const Need evicted : {Need::kCopy, level}) {
    for (const auto& [its_sync, cache] : caches_) {
      while (its_sync == sync && lacks(/*only_on_node=*/false) && cache->Evict(evicted))
        evicted_copy |= evicted > Need::kCopy;
    }
    for (const auto& [its_sync, cache] : caches_) {
      while (lacks(/*only_on_node=*/true) && cache->Evict(Need::kCopy)) {
      }
    }
  }
  caches.Release();
  absl::MutexLock lock(&mutex_);
  AwaitUntil(mutex_, Clock::now() + kLongestRelease,
             [this, most = total_ + RoomFor(sync, tag, need).least() - bytes]()
                 ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return total_ <= most; });
  return evicted_copy;
}

absl::StatusOr<Grant> Ledger::Acquire(const std::string& sync, Tag tag, const std::string& owner,
                                      int64_t bytes, Need need) {
  absl::MutexLock lock(&mutex_);
  Room room = RoomFor(sync, tag, need);
  if (need >= Need::kCopy && bytes > room.least()) {
    evicting_[sync] += bytes;
    mutex_.Unlock();
    // Caches are given the time to come free before any copy goes.
    MakeRoom(sync, tag, bytes, need, Need::kCopy);
    const bool evicted_copy = need > Need::kCopy && MakeRoom(sync, tag, bytes, need, need);
    mutex_.Lock();
    if (evicted_copy)
      refusals_[sync] = {absl::StrCat("the node gave up a copy of the weights, as ", owner, " needed ",
                                      HumanBytes(bytes), " of host memory.")};
    if ((evicting_[sync] -= bytes) == 0) evicting_.erase(sync);
    room = RoomFor(sync, tag, need);
  }
  if (bytes > room.least()) {
    const bool over_sync = bytes > room.in_sync;
    absl::Status refusal = BudgetError(
        owner, " needs ", HumanBytes(bytes), " of host memory (", ToString(tag), "), which would pass ",
        over_sync ? "spec.hostMemory.limit, " + HumanBytes(limits_[sync].value_or(0)) : NodeLimitText(room),
        need == Need::kCopy && set_aside_[sync] > 0
            ? ", less " + HumanBytes(set_aside_[sync]) + " that its engines need"
            : "",
        ". Holders: ", Holders(sync, !over_sync), ".");
    refusals_[sync] = {std::string(refusal.message())};
    if (need != Need::kInUse) return refusal;
  }
  const auto entry = held_.try_emplace({sync, tag, owner}).first;
  entry->second += bytes;
  total_ += bytes;
  const int64_t cached = need <= Need::kRelay ? bytes : 0;
  cached_[sync] += cached;
  if (limits_.contains(sync)) peaks_[sync] = std::max(peaks_[sync], Sum(sync, std::nullopt));
  return Grant(this, [this, holder = entry->first, bytes, cached](const void*) {
    absl::MutexLock release(&mutex_);
    total_ -= bytes;
    if ((cached_[std::get<0>(holder)] -= cached) == 0) cached_.erase(std::get<0>(holder));
    if ((held_[holder] -= bytes) == 0) held_.erase(holder);
  });
}

void Ledger::YieldToNeighbours() {
  const std::optional<MachineMemory> machine = machine_.Read();
  // Copies and caches stop at the whole margin, so their own growth never brings it here.
  if (!machine || machine->available >= KeptFree(*machine) - Margin(*machine) / 2) return;
  absl::MutexLock caches(&caches_mutex_);
  mutex_.Lock();
  const int64_t most = total_ + machine->available - KeptFree(*machine);
  sample_ = {};
  mutex_.Unlock();
  const auto over = [&] {
    absl::MutexLock lock(&mutex_);
    return total_ > most;
  };
  for (const Need level : {Need::kCopy, Need::kRequired}) {
    for (const auto& [sync, cache] : caches_) {
      while (over() && cache->Evict(level)) {
        if (level == Need::kCopy) continue;
        absl::MutexLock lock(&mutex_);
        refusals_[sync] = {
            absl::StrCat("the node gave up a copy of the weights, as it had ", Available(*machine), ".")};
      }
    }
  }
}

int64_t Ledger::Limit(const std::string& sync) const {
  absl::MutexLock lock(&mutex_);
  return std::min({limit_, Lookup(limits_, sync).value_or(limit_),
                   SampleKernel().memory.value_or(CgroupMemory()).limit.value_or(limit_)});
}

int64_t Ledger::CacheRoom(const std::string& sync) const {
  absl::MutexLock lock(&mutex_);
  return std::max<int64_t>(0, RoomFor(sync, Tag::kStaging, Need::kCopy).least() + Lookup(cached_, sync));
}

int64_t Ledger::Peak(const std::string& sync) const {
  absl::MutexLock lock(&mutex_);
  return Lookup(peaks_, sync);
}

std::vector<Ledger::Usage> Ledger::Holdings(const std::string& sync) const {
  std::vector<Usage> holdings;
  absl::MutexLock lock(&mutex_);
  for (const auto& [holder, bytes] : held_) {
    const auto& [its_sync, tag, owner] = holder;
    if (its_sync == sync) holdings.push_back({tag, owner, bytes});
  }
  std::ranges::stable_sort(holdings, std::greater(), &Usage::bytes);
  return holdings;
}

int64_t Ledger::Sum(const std::string& sync, std::optional<Tag> tag) const {
  int64_t sum = 0;
  for (const auto& [holder, bytes] : held_) {
    if (std::get<0>(holder) == sync && (!tag || std::get<1>(holder) == tag)) sum += bytes;
  }
  return sum;
}

const Ledger::Sample& Ledger::SampleKernel() const {
  if (Clock::now() < sample_.at + kSampleLife) return sample_;
  sample_ = {Clock::now(), cgroup_.Read(), machine_.Read()};
  if (!sample_.memory && !sample_.machine) return sample_;
  // The kernel counts only those granted bytes that have been touched.
  const int64_t touched = std::min(total_, ResidentBytes());
  if (const std::optional<CgroupMemory>& memory = sample_.memory; memory && memory->limit) {
    sample_.cgroup_ceiling = *memory->limit - memory->used + touched -
                             std::clamp(*memory->limit / kShareForMargin, kLeastMargin, kLargestMargin);
  }
  if (const std::optional<MachineMemory>& machine = sample_.machine) {
    sample_.machine_ceiling = machine->available + touched - KeptFree(*machine);
    sample_.machine_ceiling_for_essentials = machine->available + touched - kLeastMachineMargin / 2;
  }
  return sample_;
}

Ledger::Room Ledger::RoomFor(const std::string& sync, Tag tag, Need need) const {
  const Sample& sample = SampleKernel();
  const int64_t machine_ceiling =
      IsEssential(tag, need) ? sample.machine_ceiling_for_essentials : sample.machine_ceiling;
  const int64_t ceiling = std::min({limit_, sample.cgroup_ceiling, machine_ceiling});
  // One more than there are, for the next sync to be configured.
  const int64_t syncs = std::ssize(limits_) + 1;
  const int64_t allowance = std::clamp<int64_t>(ceiling / kShareForWindows / syncs, 0, kWindowAllowance);
  int64_t held = 0;
  std::map<std::string_view, int64_t> windows;
  for (const auto& [holder, bytes] : held_) {
    const auto& [its_sync, its_tag, owner] = holder;
    held += its_sync == sync ? bytes : 0;
    if (its_tag == Tag::kWindow && limits_.contains(its_sync)) windows[its_sync] += bytes;
  }
  int64_t set_aside = syncs * allowance;
  for (const auto& [its_sync, bytes] : windows) set_aside -= std::min(bytes, allowance);
  if (tag == Tag::kWindow && windows[sync] < allowance) set_aside = 0;
  // A sync that starts late needs its plans as well as its windows.
  if (tag == Tag::kPlan && need >= Need::kRequired)
    set_aside = std::clamp<int64_t>(ceiling - total_ - allowance + Sum(sync, tag), 0, set_aside);

  Room room{Lookup(limits_, sync).value_or(INT64_MAX) - held, ceiling - total_ - set_aside, set_aside,
            machine_ceiling};
  if (need == Need::kCache || need == Need::kCopy) {
    room.in_sync -= Lookup(set_aside_, sync);
    room.on_node -= Lookup(set_aside_, sync);
  }
  if (need > Need::kRelay) return room;
  room.in_sync -= Lookup(evicting_, sync);
  for (const auto& [its_sync, bytes] : evicting_) room.on_node -= bytes;
  return room;
}

std::string Ledger::NodeLimitText(const Room& room) const {
  const CgroupMemory cgroup = sample_.memory.value_or(CgroupMemory());
  std::string limit = "the agent's --memory-limit, " + HumanBytes(limit_);
  if (room.machine_ceiling < std::min(limit_, sample_.cgroup_ceiling)) {
    limit = "the headroom on the node, which has " + Available(sample_.machine.value_or(MachineMemory()));
  } else if (sample_.cgroup_ceiling < limit_) {
    limit = absl::StrCat("the headroom in the agent's cgroup, which uses ", HumanBytes(cgroup.used), " of ",
                         HumanBytes(cgroup.limit.value_or(0)));
  }
  return absl::StrCat(
      limit, room.set_aside > 0 ? ", with " + HumanBytes(room.set_aside) + " set aside for windows" : "");
}

std::string Ledger::Holders(const std::string& sync, bool others) const {
  std::vector<std::pair<int64_t, std::string>> sizes;
  for (const auto& [holder, bytes] : held_) {
    const auto& [its_sync, tag, owner] = holder;
    if (its_sync != sync && !others) continue;
    const std::string where = its_sync == sync ? "" : " of sync " + Quoted(its_sync);
    sizes.emplace_back(bytes, absl::StrCat(owner, where, " (", ToString(tag), ", ", HumanBytes(bytes), ")"));
  }
  std::ranges::sort(sizes, std::greater());
  std::vector<std::string> lines;
  lines.reserve(sizes.size());
  for (auto& [bytes, line] : sizes) lines.push_back(std::move(line));
  return lines.empty() ? "none" : Listed(lines);
}

int64_t Account::HeldBy(std::string_view owner) const {
  int64_t bytes = 0;
  for (const Ledger::Usage& usage : ledger.Holdings(sync)) bytes += usage.owner == owner ? usage.bytes : 0;
  return bytes;
}

// Steps that grow with the table keep the calls few.
int64_t Charge::StepTo(int64_t bytes) const {
  return granted() >= bytes ? 0 : std::max({bytes - granted(), granted() / 8, int64_t{4096}});
}

absl::Status Charge::Set(int64_t bytes) {
  while (!grants_.empty() && (grants_.size() > 1 ? grants_.end()[-2].first : 0) >= bytes) grants_.pop_back();
  const int64_t step = StepTo(bytes);
  if (step == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(Grant grant, account_.Acquire(Tag::kPlan, owner_, step));
  grants_.emplace_back(granted() + step, std::move(grant));
  return absl::OkStatus();
}

}  // namespace weightsync::memory
