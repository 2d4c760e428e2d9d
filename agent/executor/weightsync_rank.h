// The C interface of the rank library, which carries out an agent's lists on a framework's memory.
// A ws_rank is used from one thread at a time. When a function returns WS_FAILED, ws_error says why.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define WS_EXPORT __attribute__((visibility("default")))

enum { WS_FAILED = -1, WS_OK = 0, WS_COPY = 1 };
// A device is a CUDA ordinal, or one of these.
enum { WS_CPU = -1, WS_OTHER = -2 };

typedef struct ws_rank ws_rank;

// What a shard's `address` is of: its first element, a ws_arrangement or a ws_encoding. With either of the
// last two its strides are dense, and an encoded shard is on its floats' device.
enum { WS_STRIDED = 0, WS_ARRANGED = 1, WS_ENCODED = 2 };

typedef struct {
  uint64_t address;
  int32_t device;
  uint8_t axes;
  uint8_t type;  // A list::Type.
  uint8_t width;
  uint8_t kind;
  struct {
    int64_t extent;
    int64_t stride;  // In elements.
  } axis[8];
} ws_shard;

// Each of the shard's axes is a run of digits, as in executor::Arrangement.
typedef struct {
  uint64_t address;
  uint8_t ends[8];
  struct {
    int64_t extent;
    int64_t stride;
  } digit[24];
} ws_arrangement;

// A box of a strided shard of floats, as in executor::Blocks.
typedef struct {
  uint64_t table;
  int32_t device;  // The table's.
  uint32_t shard;
  uint8_t axes;
  uint8_t transposed;  // The last two of these axes are the shard's, exchanged.
  uint8_t dtype;       // A list::Type.
  uint8_t unused[5];
  struct {
    uint32_t offset;
    uint32_t extent;
    uint32_t block;
    uint32_t phase;
    int64_t table_stride;
  } axis[8];
} ws_blocks;

// As in codes::Arithmetic and executor::Encoding. The blocks are those of the whole shard.
typedef struct {
  ws_blocks blocks;
  uint8_t code;
  uint8_t multiplies;
  uint8_t rounds;
  uint8_t adds_zero;
  float low;
  float high;
  uint32_t tail;
} ws_encoding;

// A shard's marks, as in executor::Task. `first` is negative if the shard keeps none.
typedef struct {
  uint64_t address;
  int64_t first;
} ws_marks;

// What the caller must do for a shard whose device has no executor. The box is dense in both buffers.
typedef struct {
  uint32_t shard;
  uint8_t op;  // A list::Op. For one that writes, apply `inbound` to the box first.
  uint8_t axes;
  uint8_t type;
  uint8_t read;   // Then, if this is set, copy the box to `outbound` as `type`.
  int64_t count;  // Of a patch, which lies in `inbound` as in a list.
  int64_t offset[8];
  int64_t extent[8];
} ws_copy;

// The least sizes of the buffers. For kMarked, the box's marks go to `inbound`, eight to a byte.
enum { WS_INBOUND_BYTES = 5 << 20, WS_OUTBOUND_BYTES = 1 << 20 };

typedef void* (*ws_lookup)(void* library, const char* name);

// The protocol that the library's lists belong to.
WS_EXPORT uint32_t ws_protocol(void);
// Of the calling thread's last failure.
WS_EXPORT const char* ws_error(void);

// Unless it is `writable`, a list that writes a shard is refused. `simd` names the CPU's instructions, or is
// empty for the best. The buffers outlive the result, which is null after a failure.
WS_EXPORT ws_rank* ws_open(int writable, const char* simd, void* inbound, void* outbound);
WS_EXPORT void ws_close(ws_rank* rank);

// Maps a range of a file as memory of that number, in place of any that had it.
WS_EXPORT int ws_map(ws_rank* rank, uint32_t memory, int descriptor, int64_t offset, int64_t bytes,
                     int writable);
WS_EXPORT int ws_unmap(ws_rank* rank, uint32_t memory);

// Gives a device its executor, or takes it away. The CPU needs no `lookup`.
WS_EXPORT int ws_add_executor(ws_rank* rank, int32_t device, ws_lookup lookup, void* driver);
WS_EXPORT int ws_drop_executor(ws_rank* rank, int32_t device);

// `uuid` has room for 64 bytes.
WS_EXPORT int ws_identify_gpu(int32_t device, ws_lookup lookup, void* driver, char* uuid, int32_t* numa_node);
// These are as in executor::GpuExecutor. An import is the device window.
WS_EXPORT int ws_follow(ws_rank* rank, int32_t device, void* stream);
WS_EXPORT int ws_import(ws_rank* rank, int32_t device, int descriptor, int64_t bytes);
WS_EXPORT const char* ws_unpinned(ws_rank* rank, int32_t device);

// The tables are not copied. They and the tensors stay as they are until the next call of this. `marks` is
// null, or as long as `shards`.
WS_EXPORT void ws_bind(ws_rank* rank, const ws_shard* shards, const ws_marks* marks, uint32_t count);

// Checks a whole list, and then carries it out and writes its results. At WS_COPY, do what `copy` says and
// call ws_resume, which returns in the same ways.
WS_EXPORT int ws_run(ws_rank* rank, uint32_t memory, int64_t offset, int64_t bytes, ws_copy* copy);
WS_EXPORT int ws_resume(ws_rank* rank, ws_copy* copy);

// Fills the tables of boxes of the bound shards, as executor::Executor::Measure does. For each box, `left`
// says whether its device has no executor, so that the caller must fill that table. It returns WS_COPY if any
// is left.
WS_EXPORT int ws_measure(ws_rank* rank, const ws_blocks* boxes, int64_t count, uint8_t* left);

#ifdef __cplusplus
}
#endif
