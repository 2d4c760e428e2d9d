// Loads the rank library that its argument names, and has it cast two numbers and refuse a list. Then it
// prints what the process has mapped. It needs no C++ run-time of its own, so that it can be built for an old
// system.

#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "agent/executor/list.h"
#include "agent/executor/weightsync_rank.h"

#define CALL(function, ...) reinterpret_cast<decltype(&(function))>(dlsym(library, #function))(__VA_ARGS__)

namespace list = weightsync::list;

struct Window {
  uint16_t data[2];
  alignas(list::kAlignment) list::Step step;
  list::Axis axis;
  list::Result result;
};

int main(int /*argc*/, char** argv) {
  printf("glibc %s\n", gnu_get_libc_version());
  void* const library = dlopen(argv[1], RTLD_NOW);
  if (library == nullptr) {
    fprintf(stderr, "%s\n", dlerror());
    return 1;
  }
  static char inbound[WS_INBOUND_BYTES];
  static char outbound[WS_OUTBOUND_BYTES];
  ws_rank* const rank = CALL(ws_open, 0, "", inbound, outbound);
  const int file = memfd_create("window", 0);
  if (rank == nullptr || ftruncate(file, sizeof(Window)) != 0) return 1;
  auto* const window =
      static_cast<Window*>(mmap(nullptr, sizeof(Window), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  CALL(ws_map, rank, list::kHostWindow, file, 0, sizeof(Window), 1);
  CALL(ws_add_executor, rank, WS_CPU, nullptr, nullptr);
  const float numbers[] = {1, -2.5};
  const ws_shard shard = {.address = reinterpret_cast<uint64_t>(numbers),
                          .device = WS_CPU,
                          .axes = 1,
                          .type = static_cast<uint8_t>(list::Type::kFloat32),
                          .width = sizeof(float),
                          .axis = {{2, 1}}};
  CALL(ws_bind, rank, &shard, nullptr, 1);

  window->step = {.op = list::Op::kRead, .axes = 1, .type = list::Type::kBfloat16, .width = 2, .keyed = 1};
  for (uint32_t offset = 0; offset < 2; ++offset) {
    window->axis = {.offset = offset, .extent = 2, .stride = 1};
    ws_copy copy;
    if (CALL(ws_run, rank, list::kHostWindow, list::kAlignment, list::StepBytes(1), &copy) == WS_OK) {
      printf("read %x %x\n", window->data[0], window->data[1]);
    } else {
      puts(CALL(ws_error));
    }
  }
  CALL(ws_close, rank);

  FILE* const maps = fopen("/proc/self/maps", "r");
  for (int letter = 0; (letter = fgetc(maps)) != EOF;) putchar(letter);
}
