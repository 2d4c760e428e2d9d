#include "agent/executor/pattern.h"

#include <cstdint>
#include <cstring>

namespace {

// One run of a pattern. It holds a reference to each object while it tests it, because a property or a
// comparison may run any Python code.
class Matcher {
 public:
  Matcher(const ws_pattern& pattern, void* kept, bool record)
      : python_(*pattern.python),
        torch_(*pattern.torch),
        next_(pattern.words),
        trail_(pattern.trail),
        trail_end_(pattern.trail + pattern.trail_length),
        kept_(kept),
        record_(record) {}

  bool Test(void* object) {
    switch (*next_++) {
      case WS_ANY:
        return true;
      case WS_EQUAL:
        return Equal(object, TakeObject());
      case WS_OBJECT:
        return Object(object);
      default:
        return false;
    }
  }

 private:
  static constexpr int kPyEq = 2;
  static constexpr int kPrefetchDistance = 48;
  static constexpr int kCacheLine = 64;
  static constexpr int kWord = sizeof(void*);

  template <typename T>
  static T Read(const void* base, int64_t offset) {
    T value;
    std::memcpy(static_cast<void*>(&value), static_cast<const char*>(base) + offset, sizeof(T));
    return value;
  }

  static int64_t Word(const void* address) { return reinterpret_cast<intptr_t>(address); }

  void* TakeObject() { return Read<void*>(next_++, 0); }

  // Records `value` in the pattern's next blank, or compares it with what was recorded.
  bool Blank(int64_t value) {
    if (record_) *next_ = value;
    return *next_++ == value;
  }

  // Notes an address for the next match, and prefetches one that the last match noted. Nearly all of a
  // match's time would otherwise go on cache misses, one after another.
  void Visit(const void* base, int64_t offset = 0) {
    if (trail_end_ - trail_ <= kPrefetchDistance) return;
    __builtin_prefetch(Read<void*>(trail_ + kPrefetchDistance, 0));
    *trail_++ = Word(base) + offset;
  }

  void VisitTable(void* dict, int64_t lines) {
    void* values = Read<void*>(dict, python_.dict_bytes - kWord);
    void* table = values != nullptr ? values : Read<void*>(dict, python_.dict_bytes - 2 * kWord);
    for (int64_t line = 0; line < lines; ++line) Visit(table, line * kCacheLine);
  }

  // Takes over the reference. Null stands for a Python exception.
  bool TestOwned(void* object) {
    if (object == nullptr) return false;
    Visit(object);
    const bool passed = Test(object);
    python_.dec_ref(object);
    return passed;
  }

  void* TypeOf(void* object) const {
    void* type = python_.type(object);
    python_.dec_ref(type);
    return type;
  }

  bool Equal(void* object, void* value) const {
    if (object == value) return true;
    if (TypeOf(object) != TypeOf(value)) return false;
    python_.inc_ref(object);
    const bool equal = python_.rich_compare_bool(object, value, kPyEq) == 1;
    python_.dec_ref(object);
    return equal;
  }

  bool Object(void* object) {
    if (TypeOf(object) != TakeObject()) return false;
    for (int64_t left = *next_++; left > 0; --left) {
      if (!Aspect(object)) return false;
    }
    return true;
  }

  bool Aspect(void* object) {
    switch (*next_++) {
      case WS_AT:
        return object == TakeObject();
      case WS_KEEP:
        return python_.list_append(kept_, object) == 0;
      case WS_FIELD:
        return TestOwned(python_.generic_get_attr(object, TakeObject()));
      case WS_ATTRIBUTE:
        return TestOwned(python_.get_attr(object, TakeObject()));
      case WS_ITEMS:
        return Items(object);
      case WS_ENTRIES:
        return Entries(object);
      case WS_PREFETCH:
        VisitTable(object, *next_++);
        return true;
      case WS_GRAD:
        return Grad(object);
      case WS_MEMORY:
        return Memory(object);
      default:
        return false;
    }
  }

  bool Items(void* object) {
    void* iterator = python_.get_iter(object);
    if (iterator == nullptr) return false;
    bool passed = true;
    for (int64_t left = *next_++; passed && left > 0; --left) passed = TestOwned(python_.iter_next(iterator));
    if (void* extra = passed ? python_.iter_next(iterator) : nullptr) {
      python_.dec_ref(extra);
      passed = false;
    }
    python_.dec_ref(iterator);
    return passed;
  }

  bool Entries(void* dict) {
    const int64_t count = *next_++;
    if (python_.dict_size(dict) != count) return false;
    if (count > 0) VisitTable(dict, 2);
    intptr_t position = 0;
    for (int64_t index = 0; index < count; ++index) {
      void* key = nullptr;
      void* value = nullptr;
      if (python_.dict_next(dict, &position, &key, &value) == 0) return false;
      python_.inc_ref(value);
      if (!Equal(key, TakeObject())) {
        python_.dec_ref(value);
        return false;
      }
      if (!TestOwned(value)) return false;
    }
    return true;
  }

  bool Grad(void* tensor) {
    void* impl = Read<void*>(tensor, torch_.impl_at);
    Visit(impl, torch_.storage_at);
    return Blank(torch_.requires_grad(impl));
  }

  bool Memory(void* tensor) {
    const int64_t axes = *next_++;
    void* impl = Read<void*>(tensor, torch_.impl_at);
    void* storage = Read<void*>(impl, torch_.storage_at);
    for (int64_t offset = 0; offset < torch_.keys_at + kCacheLine; offset += kCacheLine) Visit(impl, offset);
    Visit(storage);
    Visit(storage, kCacheLine - 1);
    // These come first, because torch logs an error when it is asked about a tensor without strided memory.
    if (!Blank(Read<int64_t>(impl, torch_.keys_at)) || !Blank(Word(storage))) return false;

    void* handle = static_cast<void*>(&impl);
    void* data = nullptr;
    int64_t bytes = 0, offset = 0, dim = 0;
    int32_t dtype = 0, device = 0;
    int64_t* sizes = nullptr;
    int64_t* strides = nullptr;
    if (torch_.storage_size(handle, &bytes) != 0 || !Blank(bytes)) return false;
    if (torch_.data_ptr(handle, &data) != 0 || !Blank(Word(data))) return false;
    if (torch_.storage_offset(handle, &offset) != 0 || !Blank(offset)) return false;
    if (torch_.dtype(handle, &dtype) != 0 || !Blank(dtype)) return false;
    if (torch_.device_index(handle, &device) != 0 || !Blank(device)) return false;
    if (torch_.dim(handle, &dim) != 0 || dim != axes) return false;
    if (torch_.sizes(handle, &sizes) != 0 || torch_.strides(handle, &strides) != 0) return false;
    for (int64_t axis = 0; axis < axes; ++axis) {
      if (!Blank(sizes[axis]) || !Blank(strides[axis])) return false;
    }
    return true;
  }

  const ws_python python_;
  const ws_torch torch_;
  int64_t* next_;
  uintptr_t* trail_;
  uintptr_t* const trail_end_;
  void* const kept_;
  const bool record_;
};

}  // namespace

int ws_match(const ws_pattern* pattern, void* object, void* kept, int record) {
  return Matcher(*pattern, kept, record != 0).Test(object);
}
