#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/clock.h"
#include "common/selector.h"

namespace weightsync {

// A value at a path in the spec. An absent or null value leaves every default as it is, and only the
// first error is kept, so that a caller reads all fields and then looks once.
class SpecField {
 public:
  SpecField(const nlohmann::json* value, std::string path, absl::Status& status);

  bool present() const { return value_ != nullptr; }

  void Fail(const std::string& problem) const;
  void Expected(const std::string& what) const;

  // Declares the field an object with no other keys than these.
  const SpecField& Object(const std::vector<std::string>& keys) const;
  SpecField operator[](const std::string& key) const;

  std::vector<std::string> Keys(size_t most) const;
  std::vector<SpecField> Items(size_t most) const;

  void Read(std::string& out) const;
  void Read(bool& out) const;
  void Read(int64_t& out, int64_t least) const;
  void Read(Duration& out, absl::Duration least) const;
  void ReadQuantity(std::optional<int64_t>& out) const;

  // Leaves `out` alone unless all of it can be read: a part of a selector would match more pods.
  void Read(std::optional<Selector>& out) const;

  std::optional<size_t> Choice(const std::vector<std::string>& names) const;

  // `names` are in the enum's order.
  template <typename Enum>
  void ReadEnum(Enum& out, const std::vector<std::string>& names) const {
    if (const auto index = Choice(names)) out = static_cast<Enum>(*index);
  }

 private:
  bool Is(bool (nlohmann::json::*test)() const noexcept, const char* kind) const;
  bool HasAtMost(size_t most) const;

  const nlohmann::json* value_;
  std::string path_;
  absl::Status& status_;
};

}  // namespace weightsync
