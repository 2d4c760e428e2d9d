#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "agent/plan/format.h"
#include "agent/tensor/box.h"
#include "window.pb.h"

namespace weightsync::plan {

inline Dims ToDims(const google::protobuf::RepeatedField<int64_t>& field) {
  return {field.begin(), field.end()};
}

// A Message is any that has an offset and an extent.
template <typename Message>
Box FromProto(const Message& in) {
  return {ToDims(in.offset()), ToDims(in.extent())};
}

template <typename Message>
void ToProto(const Box& box, Message& out) {
  out.mutable_offset()->Assign(box.offset.begin(), box.offset.end());
  out.mutable_extent()->Assign(box.extent.begin(), box.extent.end());
}

struct Dtype {
  std::string name;  // As torch calls it.
  int width = 0;

  bool operator==(const Dtype&) const = default;
};

// The dtype of that name, if it is one of the floats that are cast to one another.
std::optional<Dtype> PlainFloat(const std::string& name);
bool IsPlainFloat(const Dtype& dtype);

// A set of a model's spellings, as bits. See pb::Shard.
using Spellings = uint32_t;
inline constexpr Spellings kOwnSpelling = 1;

struct Alias {
  std::string name;
  Spellings spellings;
};

struct Enclosure {
  uint32_t shard;
  uint64_t placement;
};

struct Slice {
  Box box;
  uint32_t stage;
  uint32_t shard;
};

// What few shards have. See pb::Shard.
struct Relations {
  Spellings absent = 0;
  std::vector<Alias> aliases;
  uint64_t family = 0;
  std::optional<Enclosure> within;
  std::optional<Slice> slice;
};

struct Shard {
  std::string name;
  Dtype dtype;
  Dims shape;
  Box box;
  uint32_t view = 0;  // The first shard of the layout with the identical view of memory.
  uint32_t traits = 0;
  std::shared_ptr<const Relations> related;  // Often null.

  const Relations& relations() const;
  bool alternate() const { return (relations().absent & kOwnSpelling) != 0; }
  // Null if it has no part in that one spelling.
  const std::string* NameIn(Spellings spelling) const;
  void ForEachName(absl::FunctionRef<void(const std::string&, Spellings)> visit) const;
  bool Is(pb::Shard::Trait trait) const { return (traits & trait) != 0; }
  int64_t bytes() const { return box.elements() * dtype.width; }
  pb::Shard ToMessage() const;
};

// The shards that one rank holds.
struct Layout {
  // Whether some tensors have memory in the rank only on their way into the engine.
  bool loads() const { return loader || sliced; }

  std::vector<Shard> shards;
  int64_t aliases = 0;  // Of all the shards.
  uint64_t hash = 0;
  bool loader = false;  // See pb::Layout.
  bool sliced = false;  // Some shard is a slice.
  std::optional<Dtype> loader_dtype;
  std::vector<std::shared_ptr<const Format>> formats;
  std::string unproducible;
  pb::Tiers reasons;  // Only those are set.
};

// The layouts of a trainer or a replica, by rank.
using Layouts = std::vector<std::shared_ptr<const Layout>>;

// Checks everything that a client could have got wrong. Fails with a LayoutError.
absl::StatusOr<Layout> ParseLayout(const pb::Layout& message);

// The shards of both, in order.
Layout Concatenate(const Layout& first, const Layout& second);

bool MatchesAny(const std::vector<std::string>& globs, const std::string& name);

}  // namespace weightsync::plan

namespace weightsync {
using plan::Dtype, plan::FromProto, plan::Layout, plan::Shard, plan::ToDims, plan::ToProto;
}  // namespace weightsync
