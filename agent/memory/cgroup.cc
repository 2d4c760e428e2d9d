#include "agent/memory/cgroup.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace weightsync::memory {
namespace {

namespace fs = std::filesystem;

// v1 writes a number near 2^63 for no limit, and v2 the word "max".
constexpr int64_t kNoLimit = int64_t{1} << 60;

std::optional<int64_t> ReadNumber(const fs::path& file) {
  int64_t number = 0;
  return std::ifstream(file) >> number && number >= 0 && number < kNoLimit ? std::optional(number)
                                                                           : std::nullopt;
}

// Lines of a key and a number, which a unit may follow.
std::map<std::string, int64_t> ReadKeyed(const fs::path& file) {
  std::map<std::string, int64_t> values;
  std::ifstream in(file);
  for (std::string line; std::getline(in, line);) {
    const std::vector<std::string> words = absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    if (int64_t value = 0; words.size() >= 2 && absl::SimpleAtoi(words[1], &value) && value >= 0)
      values[words[0]] = value;
  }
  return values;
}

std::optional<CgroupMemory> ReadLevel(const fs::path& folder) {
  const std::optional<int64_t> current = ReadNumber(folder / "memory.current");
  const bool v2 = current.has_value();
  const std::optional<int64_t> usage = v2 ? current : ReadNumber(folder / "memory.usage_in_bytes");
  if (!usage) return std::nullopt;
  std::map<std::string, int64_t> stat = ReadKeyed(folder / "memory.stat");
  CgroupMemory memory{ReadNumber(folder / (v2 ? "memory.max" : "memory.limit_in_bytes")),
                      std::max<int64_t>(0, *usage - stat[v2 ? "inactive_file" : "total_inactive_file"]),
                      ReadKeyed(folder / (v2 ? "memory.events" : "memory.oom_control"))["oom_kill"]};
  // v1 also tells of ancestors that a container cannot see.
  const auto inherited = stat.find("hierarchical_memory_limit");
  if (inherited != stat.end() && inherited->second < memory.limit.value_or(kNoLimit))
    memory.limit = inherited->second;
  return memory;
}

bool HasMemory(const std::string& controllers) {
  const std::vector<std::string> names = absl::StrSplit(controllers, ',');
  return std::ranges::find(names, "memory") != names.end();
}

// mountinfo writes a space as \040.
fs::path Unescaped(const std::string& field) {
  std::string text;
  return absl::CUnescape(field, &text) ? text : field;
}

}  // namespace

Cgroup Cgroup::Own(const fs::path& root) {
  // A hybrid machine lists both kinds, and then the memory controller is on v1.
  std::optional<fs::path> group;
  bool v1 = false;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; !v1 && std::getline(memberships, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    v1 = HasMemory(fields[1]);
    if (v1 || fields[1].empty()) group = fields[2];
  }

  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; group && std::getline(mounts, line);) {
    // ID, parent, device, root, mount point, options ..., "-", type, source, options of the file system.
    const std::vector<std::string> fields = absl::StrSplit(line, ' ');
    const auto dash = std::ranges::find(fields, "-");
    if (dash - fields.begin() < 5 || fields.end() - dash < 4) continue;
    if (v1 ? dash[1] != "cgroup" || !HasMemory(dash[3]) : dash[1] != "cgroup2") continue;
    const fs::path inside = group->lexically_relative(Unescaped(fields[3]));
    if (inside.empty() || *inside.begin() == "..") continue;

    std::vector<fs::path> levels = {root / Unescaped(fields[4]).relative_path()};
    for (const fs::path& name : inside) {
      if (name != ".") levels.push_back(levels.back() / name);
    }
    std::ranges::reverse(levels);
    return Cgroup(std::move(levels));
  }
  return Cgroup();
}

std::optional<CgroupMemory> Cgroup::Read() const {
  const auto room = [](const CgroupMemory& memory) {
    return memory.limit ? *memory.limit - memory.used : INT64_MAX;
  };
  std::optional<CgroupMemory> tightest;
  for (const fs::path& level : levels_) {
    const std::optional<CgroupMemory> memory = ReadLevel(level);
    if (memory && (!tightest || room(*memory) < room(*tightest))) tightest = memory;
  }
  return tightest;
}

std::optional<MachineMemory> Machine::Read() const {
  if (meminfo_.empty()) return std::nullopt;
  std::map<std::string, int64_t> kibibytes = ReadKeyed(meminfo_);
  if (!kibibytes.contains("MemAvailable:")) return std::nullopt;
  // Huge pages are neither available nor allocatable.
  const int64_t total = (kibibytes["MemTotal:"] - kibibytes["Hugetlb:"]) * 1024;
  const int64_t reserved = std::max<int64_t>(0, total - allocatable_.value_or(total));
  return MachineMemory{total, kibibytes["MemAvailable:"] * 1024, reserved};
}

int64_t ResidentBytes() {
  std::map<std::string, int64_t> kibibytes = ReadKeyed("/proc/self/status");
  return (kibibytes["RssAnon:"] + kibibytes["RssShmem:"]) * 1024;
}

}  // namespace weightsync::memory
