#include "agent/server/self_test.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "absl/strings/str_split.h"
#include "agent/device/device.h"
#include "agent/device/nccl.h"
#include "agent/gpu/nccl_network.h"
#include "agent/memory/arena.h"
#include "agent/window/window.h"
#include "common/thread.h"

namespace weightsync::server {
namespace {

constexpr int64_t kTestMemory = 64 << 20;
constexpr int64_t kTestBytes = 2 << 20;
constexpr std::chrono::seconds kNcclTestTimeout(20);

std::vector<std::byte> Noise(int64_t bytes) {
  std::vector<std::byte> noise(bytes);
  std::minstd_rand random(bytes);
  for (std::byte& byte : noise) byte = static_cast<std::byte>(random() >> 8);
  return noise;
}

View Whole(std::vector<std::byte>& bytes) { return View::Dense(bytes.data(), 1, {std::ssize(bytes)}); }

View StartOf(const device::DeviceMemory& memory, int64_t bytes) {
  return View::Dense(memory.data(), 1, {bytes}, &memory.device());
}

absl::Status Expect(const kernels::Kernels& kernels, bool same, const char* what) {
  RETURN_IF_ERROR(kernels.status());
  return same ? absl::OkStatus() : CheckError(what, ".");
}

bool Holds(const kernels::Kernels& kernels, const View& view, const std::vector<std::byte>& expected) {
  std::vector<std::byte> found(expected.size());
  kernels.Copy(Whole(found), view.AsConst());
  return found == expected;
}

// `part` is a box of a matrix with odd sides, so that rows start unaligned and end in tails.
absl::Status CheckKernelsOn(Gpu& gpu, const device::DeviceMemory& memory, int width, const Box& part) {
  const Dims extent = {67, 1031};
  const kernels::Kernels& cpu = kernels::CpuKernels();
  const kernels::Kernels& kernels = gpu.kernels();
  std::vector<std::byte> now = Noise(Product(extent) * width);
  const View on_gpu = View::Dense(memory.data(), width, extent, &gpu.device()).Sub(part);
  const View all = StartOf(memory, std::ssize(now));
  const ConstView expected = ConstView::Dense(now.data(), width, extent).Sub(part);

  kernels.Copy(all, Whole(now).AsConst());
  RETURN_IF_ERROR(Expect(kernels, Holds(kernels, all, now), "a copy to the GPU and back changed the bytes"));
  RETURN_IF_ERROR(Expect(
      kernels,
      kernels.Fingerprint(on_gpu.AsConst(), part.offset, 7) == cpu.Fingerprint(expected, part.offset, 7),
      "the fingerprint kernel disagrees with the CPU's"));
  // From one part of the device's memory to another, which takes the copy kernel.
  const View copied = View::Dense(memory.data() + memory::RoundUp(std::ssize(now), memory::kAlignment), width,
                                  part.extent, &gpu.device());
  std::vector<std::byte> dense(expected.bytes());
  cpu.Copy(View::Dense(dense.data(), width, part.extent), expected);
  kernels.Copy(copied, on_gpu.AsConst());
  return Expect(kernels, Holds(kernels, View::Dense(copied.data, 1, {copied.bytes()}, copied.device), dense),
                "the copy kernel disagrees with the CPU's");
}

absl::Status CheckKernels(Gpu& gpu) {
  ASSIGN_OR_RETURN(const DeviceBuffer memory, gpu.TakeBuffer(Gpu::Use::kSend));
  for (int width : {1, 2, 4, 8}) {
    for (const Box& part : {Box{{0, 0}, {67, 1031}}, Box{{1, 3}, {65, 1025}}})
      RETURN_IF_ERROR(CheckKernelsOn(gpu, *memory, width, part));
  }
  return absl::OkStatus();
}

// Pins the same address twice, because a new arena is often mapped where an old one was.
absl::Status CheckPinning(Gpu& gpu) {
  constexpr int64_t kPage = 64 << 10;  // The largest in use.
  std::vector<std::byte> room(2 * kPage);
  const auto address = reinterpret_cast<intptr_t>(room.data());
  std::byte* const page = room.data() + (memory::RoundUp(address, kPage) - address);
  RETURN_IF_ERROR(gpu.device().Pin(page, kPage).status());
  return gpu.device().Pin(page, kPage).status();
}

absl::Status CheckWindows(const std::shared_ptr<Gpu>& gpu) {
  ASSIGN_OR_RETURN(const std::unique_ptr<window::Window> window, window::CreateDeviceWindow(gpu, 1));
  ASSIGN_OR_RETURN(const auto imported, gpu->device().Import(window->descriptor(), window->bytes()));
  std::vector<std::byte> bytes = Noise(kTestBytes);
  const kernels::Kernels& kernels = gpu->kernels();
  kernels.Copy(StartOf(*imported, kTestBytes), Whole(bytes).AsConst());
  return Expect(kernels, Holds(kernels, View::Dense(window->Slot(0), 1, {kTestBytes}, &gpu->device()), bytes),
                "a device window does not show what was written to its import");
}

// A communicator of one rank, which sends to itself. Each link tries its own two ends when it is made.
absl::Status CheckNccl(Gpu& gpu) {
  ASSIGN_OR_RETURN(const DeviceBuffer from, gpu.TakeBuffer(Gpu::Use::kSend));
  ASSIGN_OR_RETURN(const DeviceBuffer to, gpu.TakeBuffer(Gpu::Use::kReceive));
  ASSIGN_OR_RETURN(const std::unique_ptr<device::Stream> stream, gpu.device().NewStream());
  ASSIGN_OR_RETURN(const std::string id, device::NewNcclId(*stream));
  ASSIGN_OR_RETURN(const std::unique_ptr<device::Communicator> communicator,
                   device::JoinNccl(*stream, id, 0, 1));
  const Time deadline = Clock::now() + kNcclTestTimeout;
  const auto await = [&](const std::function<absl::StatusOr<bool>()>& done) {
    const absl::StatusOr<bool> reached = device::PollUntil(deadline, done);
    return reached.value_or(true) ? reached.status()
                                  : Timeout("NCCL did not finish within ", ToString(kNcclTestTimeout), ".");
  };
  std::vector<std::byte> bytes = Noise(kTestBytes);
  gpu.kernels().Copy(StartOf(*from, kTestBytes), Whole(bytes).AsConst());
  RETURN_IF_ERROR(await([&] { return communicator->Ready(); }));
  using Transfer = device::Communicator::Transfer;
  const Transfer transfers[] = {{Transfer::kSend, 0, from->data(), kTestBytes},
                                {Transfer::kReceive, 0, to->data(), kTestBytes}};
  RETURN_IF_ERROR(communicator->Post(transfers));
  RETURN_IF_ERROR(await([&] { return communicator->Ready(); }));
  RETURN_IF_ERROR(await([&] { return stream->Idle(); }));
  return Expect(gpu.kernels(), Holds(gpu.kernels(), StartOf(*to, kTestBytes), bytes),
                "NCCL delivered other bytes than were sent");
}

absl::StatusOr<pid_t> SpawnSelfTest(std::string uuid, const Descriptor& output) {
  // Where the loader was run by hand, /proc/self/exe is the loader.
  std::string program = getauxval(AT_BASE) != 0 ? "/proc/self/exe" : program_invocation_name;
  std::string command = "self-test";
  char* const arguments[] = {program_invocation_name, command.data(), uuid.data(), nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, program.c_str(), &actions, nullptr, arguments, environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return Unavailable("the self-test did not start: ", ErrnoText(error), ".");
  return child;
}

// False if the deadline comes before the end.
bool ReadToEnd(const Descriptor& input, Time deadline, std::string& text) {
  while (true) {
    const int64_t left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    if (left <= 0) return false;
    pollfd readable{input.get(), POLLIN, 0};
    if (poll(&readable, 1, static_cast<int>(left)) <= 0) continue;
    char buffer[4096];
    const ssize_t count = read(input.get(), buffer, sizeof buffer);
    if (count == 0) return true;
    if (count > 0) text.append(buffer, count);
  }
}

// Adds the checks that finished to `results`, and returns why any others did not.
absl::Status CollectResults(const std::string& uuid, Duration limit, SelfTestResults& results) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return Unavailable("the self-test did not start: ", ErrnoText(errno), ".");
  const Descriptor input(ends[0]);
  ASSIGN_OR_RETURN(const pid_t child, SpawnSelfTest(uuid, Descriptor(ends[1])));
  std::string text;
  const bool ended = ReadToEnd(input, Clock::now() + limit, text);
  if (!ended) kill(child, SIGKILL);
  // A process that is stuck in the driver outlives SIGKILL, so another thread waits for it. If there can be
  // no thread, it stays a zombie, and the results still count.
  if (auto reaper = StartThread("the self-test", [child] { waitpid(child, nullptr, 0); }); reaper.ok())
    reaper->detach();
  // NCCL writes its log to the same output.
  results.nccl_network = gpu::NcclNetworkIn(text);
  results.nccl_speed = gpu::CheckNcclSpeed(results.nccl_network);
  for (const auto& line : std::vector<std::string>(absl::StrSplit(text, '\n'))) {
    const auto result = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!result.is_object() || !result.contains("check")) continue;
    const std::string failure = result.value("failure", "");
    results[result.value("check", "")] = failure.empty() ? absl::OkStatus() : Unavailable(failure);
  }
  return ended ? Unavailable("the self-test's process died.")
               : Timeout("the self-test did not end within ", ToString(limit), ".");
}

}  // namespace

SelfTestResults RunSelfTest(const std::string& uuid, Duration limit) {
  SelfTestResults results;
  const absl::Status cut_short = CollectResults(uuid, limit, results);
  for (const char* check : kGpuChecks) results.checks.try_emplace(check, cut_short);
  return results;
}

void SelfTestMain(const std::string& uuid) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Only its log says which network NCCL takes. An empty file name also overrides one in nccl.conf.
  // NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment yet.
  setenv("NCCL_DEBUG", "INFO", /*replace=*/1);
  setenv("NCCL_DEBUG_SUBSYS", "INIT", /*replace=*/1);
  setenv("NCCL_DEBUG_FILE", "", /*replace=*/1);
  // NOLINTEND(concurrency-mt-unsafe)
  const char* const* check = kGpuChecks;
  const auto report = [&](const absl::Status& status) {
    const nlohmann::json result = {{"check", *check++}, {"failure", std::string(status.message())}};
    std::cout << "\n" + result.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n"
              << std::flush;
  };
  const absl::StatusOr<std::shared_ptr<Gpu>> gpu = Gpu::Open(uuid, {.memory = kTestMemory});
  report(gpu.status());
  const absl::Status usable = gpu.ok() ? CheckKernels(**gpu) : gpu.status();
  report(usable);
  report(usable.ok() ? CheckPinning(**gpu) : usable);
  report(usable.ok() ? CheckWindows(*gpu) : usable);
  report(usable.ok() ? CheckNccl(**gpu) : usable);
  _exit(0);  // The driver frees everything with the process, and sooner than the destructors would.
}

}  // namespace weightsync::server
