#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "agent/tensor/box.h"
#include "window.pb.h"

namespace re2 {
class RE2;
}

namespace weightsync::plan {

// The geometry of a quantised checkpoint's format. See pb::Format.
class Format {
 public:
  // Checks everything that a client could have got wrong. Fails with a LayoutError.
  static absl::StatusOr<std::shared_ptr<const Format>> Parse(const pb::Format& message);
  explicit Format(const pb::Format& message);

  const pb::Format& message() const { return message_; }
  const pb::Format::Output& codes() const { return message_.outputs(0); }
  // Equal for formats that make the same tensors of a weight.
  uint64_t key() const { return key_; }

  // The weight whose codes would have this name and dtype.
  std::optional<std::string> WeightOf(const std::string& name, const std::string& dtype) const;
  // Why a weight of that shape cannot be held, as a clause, or nothing. The next two need one that can.
  std::string Misfit(const Dims& weight) const;
  Dims ShapeOf(const pb::Format::Output& output, const Dims& weight) const;
  // The output's elements whose cells begin in `part`. Codes whose cells reach beyond it are a second box.
  std::vector<Box> Owned(const pb::Format::Output& output, const Dims& weight, const Box& part) const;

 private:
  // As the format has the weight's axes.
  Dims Oriented(Dims dims) const;

  pb::Format message_;
  uint64_t key_;
};

// Such as compressed-tensors' weight_shape, which says nothing that an engine does not know.
inline bool HoldsShape(const pb::Format::Output& output) {
  return !output.shape().empty() && output.dtype().starts_with("int");
}

// A format's `targets` and `ignored`. They can be thousands, so they are compiled only where they are needed.
class Targets {
 public:
  static absl::StatusOr<Targets> Compile(const Format& format);
  bool Contains(const std::string& weight) const;

 private:
  std::shared_ptr<const re2::RE2> targets_;  // Null for all.
  std::shared_ptr<const re2::RE2> ignored_;  // Null for none.
};

}  // namespace weightsync::plan
