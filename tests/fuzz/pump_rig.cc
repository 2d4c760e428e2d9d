#include "tests/fuzz/pump_rig.h"

#include <sys/socket.h>

#include <array>
#include <future>

#include "agent/kernels/elements.h"
#include "tests/fuzz/framing.h"
#include "tests/fuzz/target.h"

namespace weightsync::fuzz {
namespace {

constexpr int kSlots = 3;
constexpr int64_t kSlotBytes = 512;

// Small slots on the heap, where ASan sees an overrun. A memfd would take longer than all the rest of a run.
std::unique_ptr<window::Window> WindowDouble() {
  const auto memory = std::make_shared<std::vector<std::vector<std::byte>>>(kSlots);
  std::vector<std::byte*> slots;
  for (std::vector<std::byte>& slot : *memory) {
    slot.resize(kSlotBytes);
    slots.push_back(slot.data());
  }
  return std::make_unique<window::Window>(memory, -1, kSlots * kSlotBytes, slots, kSlotBytes);
}

ThreadPool& Pool() {
  static ThreadPool pool(1);
  return pool;
}

void AwaitPool() {
  const auto idle = std::make_shared<std::promise<void>>();
  Pool().Submit([idle] { idle->set_value(); });
  idle->get_future().wait();
}

}  // namespace

PumpRig::PumpRig(const std::shared_ptr<window::Channel>& channel, int rank_socket)
    : rank_socket_(rank_socket),
      pump_(std::make_shared<window::Pump>(channel, WindowDouble(), Pool(), "the rank")) {}

void PumpRig::BeginCall(const Layout& layout) {
  const Wait at_once{Clock::now(), never_};
  pump_->Open();
  REQUIRE(
      absl::IsDeadlineExceeded(pump_->RunHook(window::HookOf(&pb::Hook::mutable_prepare), at_once).status()));
  pass_.emplace(pump_, at_once);
  live_slots_.clear();
  size_t free = kSlots - asked_slots_.size();
  for (uint32_t i = 0; i < layout.shards.size() && free > 0; ++i) {
    const Shard& shard = layout.shards[i];
    const window::Region region{i, Box::Whole(shard.box.extent), shard.dtype};
    if (region.bytes() == 0) continue;
    const auto count = [this](const Contents&) {
      ++reads_;
      return absl::OkStatus();
    };
    const absl::Status added = pass_->Add(Step::Read(region, Step::Keys{shard.box.offset, i}, count));
    const int64_t list_bytes = list::Aligned(list::StepBytes(std::ssize(shard.shape))) + sizeof(list::Result);
    REQUIRE(added.ok() == (list::Aligned(region.bytes()) + list_bytes <= kSlotBytes) && pass_->Flush().ok());
    if (added.ok()) --free;
  }
  ReadRequests();
  REQUIRE(asked_hook_ && asked_slots_.size() + free == kSlots);
}

void PumpRig::ReadRequests() {
  std::array<char, 4096> buffer;
  const ssize_t got = recv(rank_socket_, buffer.data(), buffer.size(), MSG_DONTWAIT);
  REQUIRE(got > 0);
  std::string_view stream(buffer.data(), got);
  while (const auto request = TakeMessage<pb::ToRank>(stream)) {
    if (request->has_hook()) {
      asked_hook_ = true;
    } else {
      REQUIRE(asked_slots_.insert(request->batch().slot()).second);
      live_slots_.insert(request->batch().slot());
      const pb::Batch& batch = request->batch();
      kernels::StoreElement(list::Result{0, 0, list::kAllFinite, 1},
                            pump_->window().Slot(static_cast<int>(batch.slot())) +
                                batch.list_offset() % kSlotBytes + list::Aligned(batch.list_bytes()));
    }
  }
  REQUIRE(stream.empty());
}

bool PumpRig::Acknowledge(const pb::Ack& ack) {
  const bool asked = ack.hook() ? std::exchange(asked_hook_, false) : asked_slots_.erase(ack.slot()) == 1;
  const bool live = !ack.hook() && live_slots_.erase(ack.slot()) == 1;
  if (live && ack.has_error()) live_slots_.clear();
  reads_ = 0;
  REQUIRE(pump_->Acknowledge(ack).ok() == asked);
  if (asked && !ack.hook()) AwaitPool();
  REQUIRE(reads_ == (live && !ack.has_error() ? 1 : 0));
  return asked;
}

void PumpRig::Shut() { REQUIRE(pump_->Shut(Clock::now()).ok() == (asked_slots_.empty() && !asked_hook_)); }

}  // namespace weightsync::fuzz
