// Matches Python objects and torch tensors against a pattern, so that a rank can see that its source is as it
// was without running Python for each tensor. The library links neither Python nor torch: the caller hands it
// their functions. client/weightsync/layouts/pattern.py writes the patterns.
#pragma once

#include <stdint.h>

#include "agent/executor/weightsync_rank.h"

#ifdef __cplusplus
extern "C" {
#endif

// Of Python's stable interface. Every void* is a PyObject*.
typedef struct {
  void (*inc_ref)(void*);
  void (*dec_ref)(void*);
  void* (*type)(void*);
  void* (*get_attr)(void*, void* name);
  void* (*generic_get_attr)(void*, void* name);
  int (*rich_compare_bool)(void*, void*, int op);
  void* (*get_iter)(void*);
  void* (*iter_next)(void*);
  intptr_t (*dict_size)(void*);
  int (*dict_next)(void*, intptr_t* position, void** key, void** value);
  int (*list_append)(void*, void* item);
  int64_t dict_bytes;  // A dict ends in pointers to its keys and its values. They are only used to prefetch.
} ws_python;

// A handle is the address of a pointer to a c10::TensorImpl. Those that take one return 0 on success.
typedef struct {
  int32_t (*data_ptr)(void* handle, void** out);
  int32_t (*storage_size)(void* handle, int64_t* out);
  int32_t (*storage_offset)(void* handle, int64_t* out);
  int32_t (*dtype)(void* handle, int32_t* out);
  int32_t (*device_index)(void* handle, int32_t* out);
  int32_t (*dim)(void* handle, int64_t* out);
  int32_t (*sizes)(void* handle, int64_t** out);
  int32_t (*strides)(void* handle, int64_t** out);
  bool (*requires_grad)(void* impl);
  int64_t impl_at;     // The offset of the handle in a Python tensor.
  int64_t storage_at;  // The offset of the storage's pointer in a TensorImpl.
  int64_t keys_at;     // The offset of its dispatch keys, which show its backend, layout and lazy bits.
} ws_torch;

// A pattern is one test, in 64-bit words: the test's code, and then what is listed here. The caller keeps
// every type, name and value in it alive. No other address in it is followed.
enum {
  WS_ANY,        // Passes.
  WS_EQUAL,      // value: the object is that, or of the same type and equal.
  WS_OBJECT,     // type, n, n tests: it has exactly that type, and passes all. The rest come only in here.
  WS_AT,         // address: it lies there.
  WS_KEEP,       // It is appended to `kept`.
  WS_FIELD,      // name, test: of an attribute, found without __getattr__.
  WS_ATTRIBUTE,  // name, test: of any attribute.
  WS_ITEMS,      // n, n tests: of what iterating gives.
  WS_ENTRIES,    // n, n pairs of a key and a test: of a dict's values.
  WS_PREFETCH,   // n: passes, and has later matches prefetch n cache lines of a dict's table.
  WS_GRAD,       // A blank: a tensor's requires_grad.
  WS_MEMORY,     // axes, WS_MEMORY_BLANKS + 2 * axes blanks: a strided tensor's form, and where it lies.
};
enum { WS_MEMORY_BLANKS = 7 };

typedef struct {
  const ws_python* python;
  const ws_torch* torch;
  int64_t* words;
  // Scratch that the caller zeroes once. It remembers where the last match went, to prefetch from there.
  uintptr_t* trail;
  int64_t trail_length;
} ws_pattern;

// Whether `object` matches. With `record`, the blanks are filled in and not compared. Requires the GIL, and
// may leave a Python exception set.
WS_EXPORT int ws_match(const ws_pattern* pattern, void* object, void* kept, int record);

#ifdef __cplusplus
}
#endif
