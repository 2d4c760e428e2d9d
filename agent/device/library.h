#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <string>

#include "agent/device/watchdog.h"
#include "common/status.h"

// Declares a member that calls the function `name` of `library`. The headers rename some functions by macro,
// to the version that they describe, and that is the symbol which is looked up.
#define WEIGHTSYNC_SYMBOL(name) #name
// NOLINTBEGIN(bugprone-macro-parentheses)
#define WEIGHTSYNC_FUNCTION(name) \
  Function<decltype(::name)> name { library, #name, WEIGHTSYNC_SYMBOL(name) }
// For a library that keeps several versions of a symbol, each with its own layout of structures.
#define WEIGHTSYNC_VERSIONED_FUNCTION(name, version) \
  Function<decltype(::name)> name { library, #name, #name, version }
// NOLINTEND(bugprone-macro-parentheses)

namespace weightsync::device {

// A shared library that is loaded at run time, and never unloaded.
class Library {
 public:
  // The environment's `variable` may name another file than `usual`.
  Library(const char* what, const char* variable, const char* usual) {
    const char* chosen = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
    path_ = chosen != nullptr && *chosen != '\0' ? chosen : usual;
    const Watchdog watchdog("dlopen");
    handle_ = dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ == nullptr)
      status_ =
          Unavailable("the agent cannot load ", what, ": ", dlerror(), ".");  // NOLINT(concurrency-mt-unsafe)
  }

  // Whether it was loaded, and had every symbol that was asked for.
  const absl::Status& status() const { return status_; }

  bool found() const { return handle_ != nullptr; }

  void* Find(const char* symbol, const char* version = nullptr) {
    if (handle_ == nullptr) return nullptr;
    void* found = version == nullptr ? dlsym(handle_, symbol) : dlvsym(handle_, symbol, version);
    if (found == nullptr) status_.Update(Unavailable(path_, " is too old: it has no ", symbol, "."));
    return found;
  }

 private:
  std::string path_;
  void* handle_;
  absl::Status status_;
};

template <typename Signature>
class Function;

template <typename Result, typename... Arguments>
class Function<Result(Arguments...)> {
 public:
  Function(Library& library, const char* name, const char* symbol, const char* version = nullptr)
      : name_(name), function_(reinterpret_cast<Result (*)(Arguments...)>(library.Find(symbol, version))) {}

  const char* name() const { return name_; }

  Result operator()(Arguments... arguments) const {
    const Watchdog watchdog(name_);
    return function_(arguments...);
  }

 private:
  const char* name_;
  Result (*function_)(Arguments...);
};

}  // namespace weightsync::device
