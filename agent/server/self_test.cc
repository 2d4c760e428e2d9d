#include "agent/server/self_test.h"

#include <numeric>
#include <random>

#include "agent/device/nccl.h"
#include "agent/device/poll.h"
#include "agent/memory/arena.h"
#include "agent/window/window.h"
#include "common/status.h"

namespace weightsync {
namespace {

constexpr int64_t kTestMemory = 64 << 20;
constexpr int64_t kTestBytes = 2 << 20;
constexpr std::chrono::seconds kNcclTestPatience(20);

std::vector<std::byte> Noise(int64_t bytes) {
  std::vector<std::byte> noise(bytes);
  std::minstd_rand random(bytes);
  for (std::byte& byte : noise) byte = static_cast<std::byte>(random() >> 8);
  return noise;
}

View Whole(std::vector<std::byte>& bytes) { return View::Dense(bytes.data(), 1, {std::ssize(bytes)}); }

View StartOf(const DeviceMemory& memory, int64_t bytes) {
  return View::Dense(memory.data(), 1, {bytes}, &memory.device());
}

absl::Status Agree(const Kernels& kernels, bool same, const char* what) {
  RETURN_IF_ERROR(kernels.status());
  return same ? absl::OkStatus() : CheckError(what, ".");
}

bool Holds(const Kernels& kernels, const View& view, const std::vector<std::byte>& expected) {
  std::vector<std::byte> found(expected.size());
  kernels.Copy(Whole(found), view.AsConst());
  return found == expected;
}

// On a part of a matrix with odd sides, so that rows start unaligned and end in tails.
absl::Status CheckKernelsOn(Gpu& gpu, const DeviceMemory& memory, int width, const Box& part) {
  const Dims extent = {67, 1031};
  const Kernels& cpu = CpuKernels();
  const Kernels& kernels = gpu.kernels();
  std::vector<std::byte> now = Noise(Product(extent) * width);
  const View on_gpu = View::Dense(memory.data(), width, extent, &gpu.device()).Sub(part);
  const View all = StartOf(memory, std::ssize(now));
  const ConstView expected = ConstView::Dense(now.data(), width, extent).Sub(part);

  kernels.Copy(all, Whole(now).AsConst());
  RETURN_IF_ERROR(Agree(kernels, Holds(kernels, all, now), "a copy to the GPU and back changed the bytes"));
  RETURN_IF_ERROR(Agree(
      kernels,
      kernels.Fingerprint(on_gpu.AsConst(), part.offset, 7) == cpu.Fingerprint(expected, part.offset, 7),
      "the fingerprint kernel disagrees with the CPU's"));
  // From one part of the device's memory to another, which takes the copy kernel.
  const View copied =
      View::Dense(memory.data() + RoundUp(std::ssize(now), kAlignment), width, part.extent, &gpu.device());
  std::vector<std::byte> dense(expected.bytes());
  cpu.Copy(View::Dense(dense.data(), width, part.extent), expected);
  kernels.Copy(copied, on_gpu.AsConst());
  return Agree(kernels, Holds(kernels, View::Dense(copied.data, 1, {copied.bytes()}, copied.device), dense),
               "the copy kernel disagrees with the CPU's");
}

absl::Status CheckKernels(Gpu& gpu) {
  const absl::StatusOr<Cargo> memory = gpu.TakeCargo(Gpu::Use::kSend);
  if (!memory.ok()) return memory.status();
  for (int width : {1, 2, 4, 8}) {
    for (const Box& part : {Box{{0, 0}, {67, 1031}}, Box{{1, 3}, {65, 1025}}})
      RETURN_IF_ERROR(CheckKernelsOn(gpu, **memory, width, part));
  }
  return absl::OkStatus();
}

// Twice at one address, as an arena that is mapped again often is.
absl::Status CheckPinning(Gpu& gpu) {
  constexpr int64_t kPage = 64 << 10;  // The largest in use.
  std::vector<std::byte> room(2 * kPage);
  const auto address = reinterpret_cast<intptr_t>(room.data());
  std::byte* const page = room.data() + (RoundUp(address, kPage) - address);
  RETURN_IF_ERROR(gpu.device().Pin(page, kPage).status());
  return gpu.device().Pin(page, kPage).status();
}

absl::Status CheckWindows(const std::shared_ptr<Gpu>& gpu) {
  const absl::StatusOr<std::unique_ptr<Window>> window = CreateDeviceWindow(gpu, 1);
  if (!window.ok()) return window.status();
  const auto imported = gpu->device().Import((*window)->descriptor(), (*window)->bytes());
  if (!imported.ok()) return imported.status();
  std::vector<std::byte> bytes = Noise(kTestBytes);
  const Kernels& kernels = gpu->kernels();
  kernels.Copy(StartOf(**imported, kTestBytes), Whole(bytes).AsConst());
  return Agree(kernels,
               Holds(kernels, View::Dense((*window)->Slot(0), 1, {kTestBytes}, &gpu->device()), bytes),
               "a device window does not show what was written to its import");
}

// A communicator of one rank, which sends to itself. Each link tries its own two ends when it is made.
absl::Status CheckNccl(Gpu& gpu) {
  const absl::StatusOr<Cargo> from = gpu.TakeCargo(Gpu::Use::kSend);
  const absl::StatusOr<Cargo> to = from.ok() ? gpu.TakeCargo(Gpu::Use::kReceive) : from;
  const absl::StatusOr<std::unique_ptr<Stream>> stream = to.ok() ? gpu.device().NewStream() : to.status();
  const absl::StatusOr<std::string> id = stream.ok() ? NewNcclId(**stream) : stream.status();
  absl::StatusOr<std::unique_ptr<Communicator>> joined =
      id.ok() ? JoinNccl(**stream, *id, 0, 1) : id.status();
  if (!joined.ok()) return joined.status();
  Communicator& communicator = **joined;
  const Time deadline = Clock::now() + kNcclTestPatience;
  const auto await = [&](const std::function<absl::StatusOr<bool>()>& done) {
    const absl::StatusOr<bool> reached = PollUntil(deadline, done);
    return reached.value_or(true) ? reached.status()
                                  : Timeout("NCCL did not finish within ", ToString(kNcclTestPatience), ".");
  };
  std::vector<std::byte> bytes = Noise(kTestBytes);
  gpu.kernels().Copy(StartOf(**from, kTestBytes), Whole(bytes).AsConst());
  RETURN_IF_ERROR(await([&] { return communicator.Ready(); }));
  const Communicator::Transfer transfers[] = {
      {Communicator::Transfer::kSend, 0, (*from)->data(), kTestBytes},
      {Communicator::Transfer::kReceive, 0, (*to)->data(), kTestBytes}};
  RETURN_IF_ERROR(communicator.Post(transfers));
  RETURN_IF_ERROR(await([&] { return communicator.Ready(); }));
  RETURN_IF_ERROR(await([&] { return (*stream)->Idle(); }));
  return Agree(gpu.kernels(), Holds(gpu.kernels(), StartOf(**to, kTestBytes), bytes),
               "NCCL delivered other bytes than were sent");
}

}  // namespace

void RunGpuChecks(const std::string& uuid, const std::function<void(const absl::Status&)>& report) {
  const absl::StatusOr<std::shared_ptr<Gpu>> gpu = Gpu::Open(uuid, {.memory = kTestMemory});
  report(gpu.status());
  const absl::Status usable = gpu.ok() ? CheckKernels(**gpu) : gpu.status();
  report(usable);
  report(usable.ok() ? CheckPinning(**gpu) : usable);
  report(usable.ok() ? CheckWindows(*gpu) : usable);
  report(usable.ok() ? CheckNccl(**gpu) : usable);
}

}  // namespace weightsync
