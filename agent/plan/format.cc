#include "agent/plan/format.h"

#include <re2/re2.h>

#include <algorithm>
#include <bit>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "agent/plan/piece.h"
#include "common/protocol.h"
#include "common/status.h"

namespace weightsync::plan {
namespace {

constexpr int kMaxOutputs = 8;
constexpr size_t kMaxWord = 64;
constexpr size_t kMaxRecipe = 4096;
constexpr int64_t kMaxPatternBytes = 64 << 20;

bool IsLength(int64_t length) { return length >= 0 && length <= kMaxAxisLength; }

bool IsSound(const pb::Format::Output& output) {
  const auto small = [](int64_t length) { return length > 0 && length <= kMaxAxes; };
  return output.suffix().size() <= kMaxWord && output.dtype().size() <= kMaxWord && output.width() <= 8 &&
         std::has_single_bit(output.width()) && IsLength(output.rows()) && IsLength(output.columns()) &&
         output.tail() >= 0 && output.tail() <= output.columns() && output.shape_size() <= 2 &&
         std::ranges::all_of(output.shape(), small);
}

// How many cells begin before `index`. A `cell` of 0 is the whole axis.
int64_t CellsBefore(int64_t index, int64_t cell) {
  return cell == 0 ? std::min<int64_t>(index, 1) : (index + cell - 1) / cell;
}

absl::StatusOr<std::shared_ptr<const re2::RE2>> AnyOf(
    const google::protobuf::RepeatedPtrField<std::string>& patterns) {
  if (patterns.empty()) return nullptr;
  re2::RE2::Options options(re2::RE2::Quiet);
  options.set_max_mem(kMaxPatternBytes);
  auto any = std::make_shared<re2::RE2>("(?:" + absl::StrJoin(patterns, ")|(?:") + ")", options);
  if (any->ok()) return any;
  return LayoutError("has a quantization_config with a pattern that RE2 does not take: ",
                     any->error().substr(0, kMaxTensorName), ".");
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Format>> Format::Parse(const pb::Format& message) {
  std::set<std::string_view> suffixes;
  for (const pb::Format::Output& output : message.outputs()) suffixes.insert(output.suffix());
  if (message.outputs().empty() || message.outputs_size() > kMaxOutputs ||
      std::ssize(suffixes) != message.outputs_size() || !std::ranges::all_of(message.outputs(), IsSound) ||
      message.name().size() > kMaxWord || message.recipe().size() > kMaxRecipe ||
      !IsLength(message.column_multiple()) || !message.outputs(0).shape().empty() ||
      message.outputs(0).rows() != 1 || message.outputs(0).columns() == 0) {
    return LayoutError("a rank's quantised format is malformed.");
  }
  return std::make_shared<Format>(message);
}

Format::Format(const pb::Format& message) : message_(message) {
  pb::Format made = message;
  made.clear_targets();
  made.clear_ignored();
  key_ = HashText(made.SerializeAsString());
}

std::optional<std::string> Format::WeightOf(const std::string& name, const std::string& dtype) const {
  const std::string& suffix = codes().suffix();
  if (dtype != codes().dtype() || !absl::EndsWith(name, suffix)) return std::nullopt;
  return name.substr(0, name.size() - suffix.size());
}

Dims Format::Oriented(Dims dims) const {
  if (message_.transposed()) std::swap(dims[dims.size() - 2], dims.back());
  return dims;
}

std::string Format::Misfit(const Dims& weight) const {
  const bool only_matrices =
      std::ranges::any_of(message_.outputs(), [](const auto& output) { return !output.shape().empty(); });
  if (weight.size() < 2 || weight.size() >= kMaxAxes || (only_matrices && weight.size() > 2))
    return only_matrices ? "it holds only matrices" : "it holds only matrices, and stacks of them";
  if (Product(weight) == 0) return "it holds no empty tensor";
  const int64_t multiple = std::max<int64_t>(message_.column_multiple(), 1);
  if (Oriented(weight).back() % multiple == 0) return "";
  return absl::StrCat("its ", message_.transposed() ? "rows" : "columns", " must be a multiple of ",
                      multiple);
}

Dims Format::ShapeOf(const pb::Format::Output& output, const Dims& weight) const {
  if (!output.shape().empty()) return {output.shape().begin(), output.shape().end()};
  Dims shape = Oriented(weight);
  shape[shape.size() - 2] = CellsBefore(shape[shape.size() - 2], output.rows());
  shape.back() = CellsBefore(shape.back(), output.columns());
  if (output.tail() > 0) shape.push_back(output.tail());
  return shape;
}

std::vector<Box> Format::Owned(const pb::Format::Output& output, const Dims& weight, const Box& part) const {
  if (!output.shape().empty()) {
    const bool first = part.offset == Dims(weight.size(), 0);
    return first ? std::vector{Box::Whole(ShapeOf(output, weight))} : std::vector<Box>();
  }
  Box box{Oriented(part.offset), Oriented(part.extent)};
  const size_t last = weight.size() - 1;
  const int64_t end = box.offset[last] + box.extent[last];
  for (const auto& [axis, cell] : {std::pair(last - 1, output.rows()), std::pair(last, output.columns())}) {
    const int64_t cells = CellsBefore(box.offset[axis] + box.extent[axis], cell);
    box.offset[axis] = CellsBefore(box.offset[axis], cell);
    box.extent[axis] = cells - box.offset[axis];
  }
  if (output.tail() > 0) {
    box.offset.push_back(0);
    box.extent.push_back(output.tail());
  }
  std::vector<Box> boxes = {box};
  const bool straddles = &output == &codes() && end % output.columns() != 0 && end < Oriented(weight).back();
  if (straddles && box.extent[last] > 0) {
    Box edge = box;
    edge.offset[last] += --boxes[0].extent[last];
    edge.extent[last] = 1;
    boxes.push_back(std::move(edge));
  }
  std::erase_if(boxes, [](const Box& each) { return each.elements() == 0; });
  return boxes;
}

absl::StatusOr<Targets> Targets::Compile(const Format& format) {
  Targets targets;
  ASSIGN_OR_RETURN(targets.targets_, AnyOf(format.message().targets()));
  ASSIGN_OR_RETURN(targets.ignored_, AnyOf(format.message().ignored()));
  return targets;
}

bool Targets::Contains(const std::string& weight) const {
  return (targets_ == nullptr || re2::RE2::FullMatch(weight, *targets_)) &&
         (ignored_ == nullptr || !re2::RE2::FullMatch(weight, *ignored_));
}

}  // namespace weightsync::plan
