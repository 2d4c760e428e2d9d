#include "tests/fuzz/list_rig.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "agent/executor/codes.h"
#include "tests/fuzz/target.h"

namespace weightsync::fuzz {
namespace {

template <typename T>
std::string BytesOf(std::span<const T> items) {
  return {reinterpret_cast<const char*>(items.data()), items.size_bytes()};
}

std::string Noise(size_t size) {
  std::minstd_rand random(1);
  std::string bytes(size, 0);
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

int64_t RestOfLastPage() { return getpagesize() - ListRig::kMemoryBytes % getpagesize(); }

char* OnlyMappingOf(int descriptor) {
  struct stat file {};
  REQUIRE(fstat(descriptor, &file) == 0);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    void* start = nullptr;
    std::string unused;
    std::string name;
    ino_t inode = 0;
    std::istringstream(line) >> start >> unused >> unused >> unused >> unused >> inode >> name;
    if (inode == file.st_ino && name == "/memfd:list-rig") return static_cast<char*>(start);
  }
  return nullptr;
}

}  // namespace

std::string ListedStep::Bytes() const { return BytesOf<list::Step>({&step, 1}) + BytesOf<list::Axis>(axes); }

std::string ChangesAt(const std::vector<uint32_t>& positions) {
  std::string changes = BytesOf<uint32_t>(positions);
  changes.resize(ListRig::kListAt, 1);
  return changes;
}

ListRig::SharedFile::SharedFile(ws_rank* rank, uint32_t memory, bool writable) {
  const int file = memfd_create("list-rig", MFD_CLOEXEC);
  REQUIRE(file >= 0 && ftruncate(file, kMemoryBytes) == 0);
  REQUIRE(ws_map(rank, memory, file, 0, kMemoryBytes, writable ? 1 : 0) == WS_OK);
  ranks_ = OnlyMappingOf(file);
  own_ = static_cast<char*>(mmap(nullptr, kMemoryBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  REQUIRE(ranks_ != nullptr && own_ != MAP_FAILED);
  close(file);
  // ASan guards no mapping by itself.
  ASAN_POISON_MEMORY_REGION(ranks_ + kMemoryBytes, RestOfLastPage());
}

ListRig::SharedFile::~SharedFile() {
  ASAN_UNPOISON_MEMORY_REGION(ranks_ + kMemoryBytes, RestOfLastPage());
  munmap(own_, kMemoryBytes);
}

ListRig::ListRig(bool writable, const char* simd)
    : rank_(ws_open(writable ? 1 : 0, simd, inbound_.data(), outbound_.data()), ws_close) {
  using list::Type;
  REQUIRE(rank_ != nullptr && ws_add_executor(rank_.get(), WS_CPU, nullptr, nullptr) == WS_OK);
  memories_.push_back(std::make_unique<SharedFile>(rank_.get(), list::kHostWindow, true));
  memories_.push_back(std::make_unique<SharedFile>(rank_.get(), kReadOnlyArena, false));
  memories_.push_back(std::make_unique<SharedFile>(rank_.get(), kWritableArena, true));

  AddShard(Type::kBfloat16, 2, {{16, 24}, {24, 1}});
  AddShard(Type::kFloat32, 4, {{6, 1}, {10, 7}});
  AddShard(Type::kBits, 1, {{301, 1}});
  AddShard(Type::kFloat16, 2, {{2, 2101}, {2100, 1}});
  AddShard(Type::kFloat64, 8, {{3, 40}, {4, 9}, {5, 1}});
  AddShard(Type::kFloat16, 2, {{1, 1}});
  AddShard(Type::kBits, 4, {{2, 1}, {1, 5}, {2, 64}, {2, 32}, {1, 0}, {2, 16}, {2, 8}, {3, 2}});
  AddShard(Type::kBits, 2, {{0, 4}, {4, 1}});
  AddShard(Type::kFloat32, 4, {{8, 8}, {8, 1}}, WS_OTHER);
  AddShard(Type::kBfloat16, 2, {{8, 8}, {8, 1}});
  arrangement_ = {shards_[kArranged].address, {1, 3}, {{8, 2}, {4, 16}, {2, 1}}};
  shards_[kArranged].address = reinterpret_cast<uint64_t>(&arrangement_);
  shards_[kArranged].kind = WS_ARRANGED;
  AddShard(Type::kBits, 1, {{2, 1050}, {175, 6}, {6, 1}});
  encoding_ = {.blocks = {.table = reinterpret_cast<uint64_t>(factors_.data()),
                          .device = WS_CPU,
                          .shard = kLongRows,
                          .axes = 2,
                          .dtype = static_cast<uint8_t>(Type::kBfloat16),
                          .axis = {{0, 2, 1, 0, 66}, {1, 2099, 32, 7, 1}}},
               .code = static_cast<uint8_t>(codes::Code::kE2M1),
               .low = -6,
               .high = 6,
               .tail = 6};
  shards_[kCodes].address = reinterpret_cast<uint64_t>(&encoding_);
  shards_[kCodes].kind = WS_ENCODED;
  marks_[kOctets].first = -1;
  ws_bind(rank_.get(), shards_.data(), marks_.data(), kShards);
}

// Each axis is an extent and a stride.
void ListRig::AddShard(list::Type type, int width, const std::vector<std::array<int64_t, 2>>& axes,
                       int device) {
  ws_shard& shard = shards_.emplace_back();
  shard.device = device;
  shard.type = static_cast<uint8_t>(type);
  shard.width = width;
  std::vector<int64_t> elements = {0};
  for (const auto& [extent, stride] : axes) {
    shard.axis[shard.axes++] = {extent, stride};
    std::vector<int64_t> spread;
    for (int64_t i = 0; i < extent; ++i) {
      for (const int64_t element : elements) spread.push_back(element + i * stride);
    }
    elements = spread;
  }
  constexpr int kFirstMark = 3;
  const size_t span = elements.empty() ? 0 : std::ranges::max(elements) + 1;
  const std::string marks = Noise((kFirstMark + span + 7) / 8);
  Tensor& tensor = tensors_.emplace_back(
      Tensor{Noise(span * width), std::vector<char>(span * width), {marks.begin(), marks.end()}});
  marks_.push_back({reinterpret_cast<uint64_t>(tensor.marks.data()), kFirstMark});
  std::ranges::sort(elements);
  for (size_t i = 0; i < tensor.bytes.size(); ++i) {
    if (!std::ranges::binary_search(elements, static_cast<int64_t>(i / width))) tensor.padding.push_back(i);
  }
  if (device == WS_CPU) shard.address = reinterpret_cast<uint64_t>(tensor.bytes.data());
}

ListedStep ListRig::Whole(list::Op op, Shard shard) const {
  const ws_shard& whole = shards_[shard];
  ListedStep listed{{.op = op,
                     .axes = whole.axes,
                     .type = static_cast<list::Type>(whole.type),
                     .width = whole.width,
                     .keyed = 1,
                     .shard = shard,
                     .memory = op == list::Op::kRead ? kWritableArena : kReadOnlyArena},
                    std::vector<list::Axis>(whole.axes)};
  uint32_t stride = 1;
  for (int axis = whole.axes - 1; axis >= 0; --axis) {
    listed.axes[axis] = {.extent = static_cast<uint32_t>(whole.axis[axis].extent), .stride = stride};
    stride *= listed.axes[axis].extent;
  }
  return listed;
}

void ListRig::Load(std::string_view changes, std::string_view steps) {
  // A dense shard differs from this in its first element alone, so that a diff has room for its changes.
  static const std::string kContents = Noise(kMemoryBytes).replace(0, 1, "?");
  for (Tensor& tensor : tensors_) std::ranges::copy(tensor.first, tensor.bytes.begin());
  for (const auto& memory : memories_) std::ranges::copy(kContents, memory->bytes().begin());
  char* const window = memories_[0]->bytes().data();
  changes.copy(window, kListAt);
  list_bytes_ = steps.copy(window + kListAt, kMemoryBytes - kListAt);
}

std::string ListRig::RunAt(uint32_t memory, int64_t offset, int64_t bytes) {
  ws_copy copy{};
  int outcome = ws_run(rank_.get(), memory, offset, bytes, &copy);
  for (; outcome == WS_COPY; outcome = ws_resume(rank_.get(), &copy)) CheckCopy(copy);
  if (outcome == WS_OK) return "";
  REQUIRE(outcome == WS_FAILED && *ws_error() != '\0');
  return ws_error();
}

// Python does what a copy says without a second look.
void ListRig::CheckCopy(const ws_copy& copy) const {
  const ws_shard& shard = shards_[kPortable];
  REQUIRE(copy.shard == kPortable && copy.axes == shard.axes);
  int64_t elements = 1;
  for (int axis = 0; axis < copy.axes; ++axis) {
    REQUIRE(copy.offset[axis] >= 0 && copy.extent[axis] > 0);
    REQUIRE(copy.offset[axis] + copy.extent[axis] <= shard.axis[axis].extent);
    elements *= copy.extent[axis];
  }
  if (!list::Patches(static_cast<list::Op>(copy.op))) return;
  REQUIRE(copy.count >= 0 && copy.count <= elements);
  const std::span positions(reinterpret_cast<const uint32_t*>(inbound_.data()), copy.count);
  for (const uint32_t position : positions) REQUIRE(position < elements);
}

std::string ListRig::ShardBytes() const {
  std::string all;
  for (const Tensor& tensor : tensors_) all.append(tensor.bytes.begin(), tensor.bytes.end());
  return all;
}

std::string ListRig::MemoryBytes() const {
  std::string all;
  for (const auto& memory : memories_) all.append(memory->bytes().data(), kMemoryBytes);
  return all;
}

bool ListRig::PaddingIsIntact() const {
  for (const Tensor& tensor : tensors_) {
    for (const size_t i : tensor.padding) {
      if (tensor.bytes[i] != tensor.first[i]) return false;
    }
  }
  return true;
}

}  // namespace weightsync::fuzz
