#include "agent/plan/layout.h"

#include <fnmatch.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "agent/plan/piece.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::plan {
namespace {

constexpr size_t kMaxDtypeName = 64;
constexpr int kMaxFormats = 64;
constexpr size_t kMaxReason = 1000;

absl::Status CheckName(const std::string& name) {
  if (!name.empty() && name.size() <= kMaxTensorName) return absl::OkStatus();
  return LayoutError("a tensor's name has ", name.size(), " bytes; it must have 1 to ", kMaxTensorName, ".");
}

// Comes first, so that nothing long is copied or quoted.
absl::Status CheckLengths(const pb::Shard& shard) {
  RETURN_IF_ERROR(CheckName(shard.name()));
  if (shard.aliases_size() > std::numeric_limits<Spellings>::digits)
    return LayoutError(shard.name(), " has more names than a model has spellings.");
  for (const pb::Shard::Alias& alias : shard.aliases()) RETURN_IF_ERROR(CheckName(alias.name()));
  if (shard.dtype().size() > kMaxDtypeName) {
    return LayoutError("the name of the dtype of ", shard.name(), " has ", shard.dtype().size(),
                       " bytes; the limit is ", kMaxDtypeName, ".");
  }
  const int axes = std::max({shard.shape_size(), shard.offset_size(), shard.extent_size(),
                             shard.slice().offset_size(), shard.slice().extent_size()});
  if (axes > kMaxAxes) return LayoutError(shard.name(), " has ", axes, " axes; the limit is ", kMaxAxes, ".");
  if (shard.shape().empty()) return LayoutError(shard.name(), " has no axes; a scalar has the shape [1].");
  return absl::OkStatus();
}

absl::Status CheckShard(const Shard& shard) {
  const auto width = static_cast<unsigned>(shard.dtype.width);
  if (width > 8 || !std::has_single_bit(width)) {
    return LayoutError(shard.name, " has elements of ", width,
                       " bytes; only dtypes of 1, 2, 4 and 8 can be synced.");
  }
  double bytes = width;
  for (int64_t length : shard.shape) {
    bytes *= static_cast<double>(std::max<int64_t>(length, 1));
    if (length < 0 || length > kMaxAxisLength || bytes > kMaxRankBytes) {
      return LayoutError(shard.name, " has shape ", ToString(shard.shape), "; the limits are ",
                         kMaxAxisLength, " elements on an axis and ", HumanBytes(kMaxRankBytes),
                         " in a tensor.");
    }
  }
  const std::optional<Slice>& slice = shard.relations().slice;
  for (const Box* box : {&shard.box, slice ? &slice->box : &shard.box}) {
    if (Box::Whole(shard.shape).Contains(*box)) continue;
    return LayoutError("a shard of ", shard.name, " has extent ", ToString(box->extent), " at offset ",
                       ToString(box->offset), ", which is not inside its shape ", ToString(shard.shape), ".");
  }
  return absl::OkStatus();
}

std::shared_ptr<const Relations> ParseRelations(const pb::Shard& in) {
  if (in.absent() == 0 && in.aliases().empty() && in.family() == 0 && !in.has_within() && !in.has_slice())
    return nullptr;
  Relations relations{.absent = in.absent(), .family = in.family()};
  for (const pb::Shard::Alias& alias : in.aliases())
    relations.aliases.push_back({alias.name(), alias.spellings() & ~(in.absent() | kOwnSpelling)});
  if (in.has_within()) relations.within = {in.within().shard(), in.within().placement()};
  if (in.has_slice()) relations.slice = {FromProto(in.slice()), in.slice().stage(), in.slice().shard()};
  return std::make_shared<Relations>(std::move(relations));
}

// All that a layout says beside its shards.
absl::Status ParseDeclarations(const pb::Layout& message, Layout& layout) {
  layout.loader = message.loader();
  layout.loader_dtype = PlainFloat(message.loader_dtype());
  if (!layout.loader_dtype && !message.loader_dtype().empty())
    return LayoutError("a loader's dtype must be a 16-, 32- or 64-bit float.");
  if (message.formats_size() > kMaxFormats)
    return LayoutError("a rank has ", message.formats_size(), " quantised formats; the limit is ",
                       kMaxFormats, ".");
  for (const pb::Format& format : message.formats()) {
    ASSIGN_OR_RETURN(layout.formats.emplace_back(), Format::Parse(format));
  }
  layout.unproducible = Clipped(message.unproducible(), kMaxReason);
  layout.reasons.set_arranged_reason(Clipped(message.arranged_reason(), kMaxReason));
  layout.reasons.set_slices_reason(Clipped(message.slices_reason(), kMaxReason));
  layout.reasons.set_loader_reason(Clipped(message.loader_reason(), kMaxReason));
  return absl::OkStatus();
}

}  // namespace

std::optional<Dtype> PlainFloat(const std::string& name) {
  static const Dtype kFloats[] = {{"float16", 2}, {"bfloat16", 2}, {"float32", 4}, {"float64", 8}};
  const Dtype* found = std::ranges::find(kFloats, name, &Dtype::name);
  return found == std::end(kFloats) ? std::nullopt : std::optional(*found);
}

bool IsPlainFloat(const Dtype& dtype) { return PlainFloat(dtype.name) == dtype; }

absl::StatusOr<Layout> ParseLayout(const pb::Layout& message) {
  if (message.shards_size() > kMaxShards)
    return LayoutError("a rank has ", message.shards_size(), " shards; the limit is ", kMaxShards, ".");
  Layout layout;
  layout.shards.reserve(message.shards_size());
  int64_t bytes = 0;
  for (const pb::Shard& in : message.shards()) {
    RETURN_IF_ERROR(CheckLengths(in));
    const Dtype dtype{in.dtype(), static_cast<int>(in.width())};
    const Shard& shard = layout.shards.emplace_back(Shard{in.name(), dtype, ToDims(in.shape()), FromProto(in),
                                                          in.view(), in.traits(), ParseRelations(in)});
    RETURN_IF_ERROR(CheckShard(shard));
    if (shard.view >= layout.shards.size() || layout.shards[shard.view].box.extent != shard.box.extent ||
        layout.shards[shard.view].dtype != shard.dtype) {
      return LayoutError(shard.name, " is said to share its memory with a shard that is not like it.");
    }
    if (std::cmp_greater_equal(in.within().shard(), message.shards_size()))
      return LayoutError(shard.name, " is said to lie in a shard that the rank does not have.");
    layout.aliases += in.aliases_size();
    layout.sliced |= in.has_slice();
    bytes += shard.alternate() ? 0 : shard.bytes();
    if (bytes > kMaxRankBytes) return LayoutError("a rank holds more than ", HumanBytes(kMaxRankBytes), ".");
  }
  layout.hash = HashText(message.SerializeAsString());
  RETURN_IF_ERROR(ParseDeclarations(message, layout));
  return layout;
}

const Relations& Shard::relations() const {
  static const Relations kNone;
  return related != nullptr ? *related : kNone;
}

const std::string* Shard::NameIn(Spellings spelling) const {
  for (const Alias& alias : relations().aliases) {
    if ((alias.spellings & spelling) != 0) return &alias.name;
  }
  return (relations().absent & spelling) != 0 ? nullptr : &name;
}

void Shard::ForEachName(absl::FunctionRef<void(const std::string&, Spellings)> visit) const {
  Spellings left = ~relations().absent;
  for (const Alias& alias : relations().aliases) {
    visit(alias.name, alias.spellings & left);
    left &= ~alias.spellings;
  }
  visit(name, left);
}

pb::Shard Shard::ToMessage() const {
  pb::Shard message;
  message.set_name(name);
  message.set_dtype(dtype.name);
  message.set_width(dtype.width);
  message.mutable_shape()->Assign(shape.begin(), shape.end());
  ToProto(box, message);
  message.set_view(view);
  message.set_traits(traits);
  if (const std::optional<Slice>& slice = relations().slice) {
    ToProto(slice->box, *message.mutable_slice());
    message.mutable_slice()->set_stage(slice->stage);
    message.mutable_slice()->set_shard(slice->shard);
  }
  return message;
}

Layout Concatenate(const Layout& first, const Layout& second) {
  Layout both = first;
  for (const Shard& shard : second.shards) both.shards.emplace_back(shard).view += first.shards.size();
  return both;
}

bool MatchesAny(const std::vector<std::string>& globs, const std::string& name) {
  return std::ranges::any_of(
      globs, [&](const std::string& glob) { return fnmatch(glob.c_str(), name.c_str(), 0) == 0; });
}

}  // namespace weightsync::plan
