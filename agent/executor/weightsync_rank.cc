#include "agent/executor/weightsync_rank.h"

#include <cstdio>

#include "agent/executor/runner.h"
#include "common/protocol_version.h"

using weightsync::executor::Runner;

struct ws_rank : Runner {
  using Runner::Runner;
};

namespace {

constexpr size_t kUuidBytes = 64;
thread_local char last_error[1024];

// No exception may leave the library.
template <typename Body>
int Guarded(Body body) {
  try {
    return body();
  } catch (const std::exception& failure) {
    std::snprintf(last_error, sizeof(last_error), "%s", failure.what());
    return WS_FAILED;
  }
}

template <typename Body>
int Attempt(Body body) {
  return Guarded([&] { return body(), WS_OK; });
}

}  // namespace

uint32_t ws_protocol() { return weightsync::kProtocol; }

const char* ws_error() { return last_error; }

ws_rank* ws_open(int writable, const char* simd, void* inbound, void* outbound) {
  ws_rank* rank = nullptr;
  Attempt([&] {
    rank =
        new ws_rank(writable != 0, simd, static_cast<std::byte*>(inbound), static_cast<std::byte*>(outbound));
  });
  return rank;
}

void ws_close(ws_rank* rank) { delete rank; }

int ws_map(ws_rank* rank, uint32_t memory, int descriptor, int64_t offset, int64_t bytes, int writable) {
  return Attempt([&] { rank->Map(memory, descriptor, offset, bytes, writable != 0); });
}

int ws_unmap(ws_rank* rank, uint32_t memory) {
  return Attempt([&] { rank->Unmap(memory); });
}

int ws_add_executor(ws_rank* rank, int32_t device, ws_lookup lookup, void* driver) {
  return Attempt([&] { rank->AddExecutor(device, {lookup, driver}); });
}

int ws_drop_executor(ws_rank* rank, int32_t device) {
  return Attempt([&] { rank->DropExecutor(device); });
}

int ws_identify_gpu(int32_t device, ws_lookup lookup, void* driver, char* uuid, int32_t* numa_node) {
  return Attempt([&] {
    const auto identity = weightsync::executor::IdentifyGpu({lookup, driver}, device);
    std::snprintf(uuid, kUuidBytes, "%s", identity.uuid.c_str());
    *numa_node = identity.numa_node;
  });
}

int ws_follow(ws_rank* rank, int32_t device, void* stream) {
  return Attempt([&] { rank->Gpu(device).Follow(stream); });
}

int ws_import(ws_rank* rank, int32_t device, int descriptor, int64_t bytes) {
  return Attempt([&] { rank->Import(device, descriptor, bytes); });
}

const char* ws_unpinned(ws_rank* rank, int32_t device) {
  const char* cause = "";
  Attempt([&] { cause = rank->Gpu(device).unpinned().c_str(); });
  return cause;
}

void ws_bind(ws_rank* rank, const ws_shard* shards, const ws_marks* marks, uint32_t count) {
  rank->Bind({shards, count}, marks);
}

int ws_run(ws_rank* rank, uint32_t memory, int64_t offset, int64_t bytes, ws_copy* copy) {
  return Guarded([&] { return rank->Run(memory, offset, bytes, *copy) ? WS_OK : WS_COPY; });
}

int ws_resume(ws_rank* rank, ws_copy* copy) {
  return Guarded([&] { return rank->Resume(*copy) ? WS_OK : WS_COPY; });
}

int ws_measure(ws_rank* rank, const ws_blocks* boxes, int64_t count, uint8_t* left) {
  return Guarded([&] { return rank->Measure({boxes, static_cast<size_t>(count)}, left) ? WS_OK : WS_COPY; });
}
