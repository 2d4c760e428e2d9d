#pragma once

#include <string>
#include <vector>

#include "agent/plan/layout.h"
#include "agent/plan/trainer_plan.h"

namespace weightsync {

struct TestShard {
  std::string name;
  Dims shape;
  Box box = Box::Whole(shape);
  Dtype dtype = {"bfloat16", 2};
  int view = -1;  // Its own.
};

inline pb::Layout LayoutMessage(const std::vector<TestShard>& shards) {
  pb::Layout message;
  for (const TestShard& shard : shards) {
    pb::Shard& out = *message.add_shards();
    out.set_name(shard.name);
    out.set_dtype(shard.dtype.name);
    out.set_width(shard.dtype.width);
    out.mutable_shape()->Assign(shard.shape.begin(), shard.shape.end());
    ToProto(shard.box, out);
    out.set_view(shard.view < 0 ? message.shards_size() - 1 : shard.view);
  }
  return message;
}

inline plan::Layouts LayoutsOf(const std::vector<std::vector<TestShard>>& ranks) {
  plan::Layouts layouts;
  for (const auto& shards : ranks)
    layouts.push_back(std::make_shared<Layout>(plan::ParseLayout(LayoutMessage(shards)).value()));
  return layouts;
}

}  // namespace weightsync
