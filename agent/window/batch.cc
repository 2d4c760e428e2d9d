#include "agent/window/batch.h"

#include <cstring>

#include "agent/kernels/elements.h"
#include "agent/kernels/numbers.h"
#include "agent/kernels/runs.h"
#include "agent/plan/piece.h"
#include "common/protocol.h"
#include "common/status.h"

namespace weightsync::window {
namespace {

using kernels::CopyRuns, kernels::Move, kernels::StoreElement;
using list::Op;

static_assert(kBlockBytes <= list::kMaxStepBytes && kMaxAxes == list::kMaxAxes &&
              memory::kAlignment == list::kAlignment && memory::kFirstArenaNumber == list::kFirstArena);

// How many bytes of regions a batch covers. Each costs a CPU some Python and two context switches, and a GPU
// a launch and a wait.
constexpr int64_t kCpuBytes = 16 << 20;
constexpr int64_t kGpuBytes = 256 << 20;

bool OnDevice(const Step& step) { return step.twin.device != nullptr; }

bool InSlot(const Step& step) { return HasData(step.op) && step.arena == nullptr; }

View SlotView(const Step& step, std::byte* data, const Device* device = nullptr) {
  return View::Dense(data, step.region.dtype.width, step.region.box.extent, device);
}

View Writable(const ConstView& view) {
  return {const_cast<std::byte*>(view.data), view.width, view.extent, view.strides, view.device};
}

list::Type TypeOf(const Dtype& dtype) {
  const std::string_view name = dtype.name;
  return name == "bfloat16"  ? list::Type::kBfloat16
         : name == "float16" ? list::Type::kFloat16
         : name == "float32" ? list::Type::kFloat32
         : name == "float64" ? list::Type::kFloat64
                             : list::Type::kBits;
}

void AskToScreen(const Dtype& dtype, list::Step& out) {
  const kernels::NumberFormat format = kernels::NumberFormat::OfParts(dtype.name, dtype.width);
  if (format.special_mask == 0) return;
  const int shift = format.width == 8 ? 32 : 0;
  out.screen_width = format.width;
  out.special_mask = format.special_mask >> shift;
  out.special = format.special >> shift;
}

// Writes the step's record of the list at `out`, and returns its end. `offset` is where the step's data or
// changes lie in their window.
std::byte* Encode(const Step& step, int64_t offset, std::byte* out) {
  const auto& [shard, box, dtype] = step.region;
  const auto axes = std::ssize(box.extent);
  // The agent's own kernels fingerprint what is read into a device window.
  const bool keyed = step.keys && !(OnDevice(step) && step.op == Op::kRead);
  list::Step header{.op = step.op,
                    .axes = static_cast<uint8_t>(axes),
                    .type = TypeOf(dtype),
                    .width = static_cast<uint8_t>(dtype.width),
                    .keyed = keyed,
                    .shard = shard,
                    .memory = OnDevice(step) ? list::kDeviceWindow : list::kHostWindow,
                    .data = static_cast<uint64_t>(offset),
                    .changes = static_cast<uint32_t>(offset),
                    .count = static_cast<uint32_t>(step.count),
                    .salt = step.keys ? step.keys->salt : 0};
  if (step.arena != nullptr) {
    header.memory = step.arena->number;
    header.data = step.twin.data - step.arena->data;
  }
  if (step.screened) AskToScreen(dtype, header);
  StoreElement(header, out);
  int64_t dense = 1;
  for (int64_t i = axes; i-- > 0; dense *= box.extent[i]) {
    StoreElement(list::Axis{static_cast<uint32_t>(box.offset[i]), static_cast<uint32_t>(box.extent[i]),
                            static_cast<uint32_t>(step.keys ? step.keys->origin[i] : 0),
                            static_cast<uint32_t>(step.arena != nullptr ? step.twin.strides[i] : dense)},
                 out + sizeof(header), i);
  }
  return out + list::StepBytes(axes);
}

// Merges `next` into `last`, if both are dense and `next` directly follows `last` on both sides.
bool Extend(Move& last, const Move& next) {
  const auto dense = [](const Move& move) {
    return kernels::RunCursor(move.to.AsConst(), move.from).axes().empty();
  };
  const int64_t bytes = last.to.bytes();
  if (next.to.data != last.to.data + bytes || next.from.data != last.from.data + bytes || !dense(last) ||
      !dense(next)) {
    return false;
  }
  const Dims extent = {bytes + next.to.bytes()};
  last = {View::Dense(last.to.data, 1, extent, last.to.device),
          ConstView::Dense(last.from.data, 1, extent, last.from.device)};
  return true;
}

}  // namespace

int64_t Batch::MostChanges(int64_t slot_bytes, int width) {
  constexpr int64_t kOverhead = 3 * memory::kAlignment + list::StepBytes(kMaxAxes) + sizeof(list::Result);
  return (slot_bytes - kOverhead) / (int64_t{sizeof(uint32_t)} + width);
}

bool Batch::TryAdd(Step& step, const Room& room) {
  const int64_t bytes = step.region.bytes();
  const int64_t taken =
      InSlot(step) ? list::Aligned(bytes) : list::ChangesBytes(step.count, step.region.dtype.width);
  const int64_t host_end = host_end_ + (OnDevice(step) ? 0 : taken);
  const int64_t device_end = device_end_ + (OnDevice(step) ? taken : 0);
  const int64_t list_bytes = list_bytes_ + list::StepBytes(std::ssize(step.region.box.extent));
  const int64_t steps = std::ssize(steps_) + 1;
  const int64_t most_covered = room.on_gpu ? kGpuBytes : kCpuBytes;
  if (host_end + list::Aligned(list_bytes) + steps * int64_t{sizeof(list::Result)} > room.host_bytes ||
      device_end > room.device_bytes || steps > list::kMaxSteps || covered_bytes_ + bytes > most_covered) {
    return false;
  }
  offsets_.push_back(OnDevice(step) ? device_end_ : host_end_);
  host_end_ = host_end;
  device_end_ = device_end;
  list_bytes_ = list_bytes;
  covered_bytes_ += bytes;
  Work& work = Writes(step.op) ? prepare_ : collect_;
  // A GPU may keep its caller waiting, and its slots are too large for one thread to keep up.
  work.slow |= !step.brief || OnDevice(step) || (room.on_gpu && taken > 0);
  work.moves |= taken > 0;
  steps_.push_back(std::move(step));
  return true;
}

void Batch::Clear() {
  steps_.clear();
  offsets_.clear();
  host_end_ = device_end_ = list_bytes_ = covered_bytes_ = 0;
  prepare_ = collect_ = {};
}

absl::StatusOr<std::vector<uint64_t>> Batch::CopyOnDevice(Op op, int index, const Window* device) const {
  if (device_end_ == 0) return std::vector<uint64_t>();
  std::vector<Move> moves;
  std::vector<kernels::Keyed> keyed;
  const void* allocation = nullptr;
  for (size_t i = 0; i < steps_.size(); ++i) {
    const Step& step = steps_[i];
    if (!OnDevice(step) || step.op != op) continue;
    const View view = SlotView(step, device->Slot(index) + offsets_[i], device->device());
    if (step.keys && op == Op::kRead) keyed.push_back({view.AsConst(), step.keys->origin, step.keys->salt});
    const Move move = op == Op::kRead ? Move{Writable(step.twin), view.AsConst()} : Move{view, step.twin};
    // One copy must not span two allocations, even if they are neighbours.
    const bool same =
        std::exchange(allocation, step.owner.get()) == step.owner.get() && allocation != nullptr;
    if (!same || !Extend(moves.back(), move)) moves.push_back(move);
  }
  device->kernels().CopyAll(moves);
  std::vector<uint64_t> fingerprints = device->kernels().FingerprintAll(keyed);
  RETURN_IF_ERROR(device->kernels().status());
  return fingerprints;
}

absl::Status Batch::Prepare(int index, const Window& host, const Window* device) const {
  std::byte* const slot = host.Slot(index);
  std::byte* next = slot + list_offset();
  for (size_t i = 0; i < steps_.size(); ++i) {
    const Step& step = steps_[i];
    next = Encode(step, index * (OnDevice(step) ? *device : host).slot_bytes() + offsets_[i], next);
    if (step.fill != nullptr) {
      RETURN_IF_ERROR(step.fill(slot + offsets_[i]));
    } else if (step.op == Op::kWrite && InSlot(step) && !OnDevice(step)) {
      CopyRuns(SlotView(step, slot + offsets_[i]), step.twin);
    }
  }
  // Otherwise a rank that did nothing would seem to have answered as it did for an earlier batch.
  std::memset(slot + results_offset(), 0, steps_.size() * sizeof(list::Result));
  return CopyOnDevice(Op::kWrite, index, device).status();
}

absl::Status Batch::Collect(int index, const Window& host, const Window* device,
                            const std::string& rank) const {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> on_device, CopyOnDevice(Op::kRead, index, device));
  auto next_on_device = on_device.begin();
  std::byte* const slot = host.Slot(index);
  for (size_t i = 0; i < steps_.size(); ++i) {
    const Step& step = steps_[i];
    const auto result = kernels::LoadElement<list::Result>(slot + results_offset(), static_cast<int64_t>(i));
    const int64_t elements = step.region.box.elements();
    if (result.done != 1)
      return CheckError(rank, " answered for a step that its executor did not carry out.");
    if (result.count > elements || (result.non_finite != list::kAllFinite && result.non_finite >= elements))
      return CheckError(rank, " gave a result that lies outside its step.");

    Contents contents{.fingerprint = result.fingerprint, .count = result.count};
    if (step.screened && result.non_finite != list::kAllFinite) contents.non_finite = result.non_finite;
    if (step.op == Op::kRead && OnDevice(step)) {
      if (step.keys) contents.fingerprint = *next_on_device++;
    } else if (step.op == Op::kRead && InSlot(step)) {
      contents.view = SlotView(step, slot + offsets_[i]).AsConst();
      if (step.twin.data != nullptr) CopyRuns(Writable(step.twin), contents.view);
    } else if (Lists(step.op) && contents.count <= step.count) {
      contents.positions = slot + offsets_[i];
      contents.values = contents.positions + list::ValuesAt(step.count);
    }
    if (step.use != nullptr) RETURN_IF_ERROR(step.use(contents));
  }
  return absl::OkStatus();
}

}  // namespace weightsync::window
