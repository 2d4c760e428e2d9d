#include "bench/plan_model.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "agent/plan/layout.h"

namespace weightsync::bench {
namespace {

constexpr int64_t kHidden = 7168;
constexpr int64_t kDenseWidth = 18432;
constexpr int64_t kExpertWidth = 2048;
constexpr int64_t kQueryRank = 1536;
constexpr int64_t kKeyRank = 512;
constexpr int64_t kHeadWidth = 128;
constexpr int64_t kRotaryWidth = 64;

// Part `index` of `count`.
struct Share {
  int index = 0;
  int count = 1;

  int64_t begin(int64_t length) const { return length * index / count; }
  int64_t end(int64_t length) const { return length * (index + 1) / count; }
};

class RankBuilder {
 public:
  RankBuilder(const Model& model, const Sharding& sharding, int rank) : model_(model) {
    if (sharding.fsdp) {
      rows_ = Share{rank, sharding.ranks};
      return;
    }
    const int per_stage = sharding.ranks / sharding.stages;
    const int local = rank % per_stage;
    stage_ = {rank / per_stage, sharding.stages};
    tensor_ = {local % sharding.tensor, sharding.tensor};
    expert_tensor_ = {local % sharding.expert_tensor, sharding.expert_tensor};
    experts_ = {local / sharding.expert_tensor % sharding.expert_groups, sharding.expert_groups};
  }

  pb::Layout Build() && {
    if (stage_.index == 0) Add("model.embed_tokens.weight", {model_.vocabulary, kHidden}, tensor_);
    for (int64_t layer = stage_.begin(model_.layers); layer < stage_.end(model_.layers); ++layer)
      AddLayer(layer);
    if (stage_.index == stage_.count - 1) {
      Add("model.norm.weight", {kHidden});
      Add("lm_head.weight", {model_.vocabulary, kHidden}, tensor_);
    }
    return std::move(layout_);
  }

 private:
  void AddLayer(int64_t layer) {
    const std::string prefix = absl::StrCat("model.layers.", layer, ".");
    Add(prefix + "input_layernorm.weight", {kHidden});
    Add(prefix + "self_attn.q_a_proj.weight", {kQueryRank, kHidden});
    Add(prefix + "self_attn.q_a_layernorm.weight", {kQueryRank});
    Add(prefix + "self_attn.q_b_proj.weight", {model_.heads * (kHeadWidth + kRotaryWidth), kQueryRank},
        tensor_);
    Add(prefix + "self_attn.kv_a_proj_with_mqa.weight", {kKeyRank + kRotaryWidth, kHidden});
    Add(prefix + "self_attn.kv_a_layernorm.weight", {kKeyRank});
    Add(prefix + "self_attn.kv_b_proj.weight", {2 * kHeadWidth * model_.heads, kKeyRank}, tensor_);
    Add(prefix + "self_attn.o_proj.weight", {kHidden, model_.heads * kHeadWidth}, tensor_, 1);
    Add(prefix + "post_attention_layernorm.weight", {kHidden});
    if (layer < model_.dense_layers) return AddMlp(prefix + "mlp.", kDenseWidth, tensor_);
    Add(prefix + "mlp.gate.weight", {model_.experts, kHidden});
    Add(prefix + "mlp.gate.e_score_correction_bias", {model_.experts});
    AddMlp(prefix + "mlp.shared_experts.", kExpertWidth, tensor_);
    for (int64_t expert = experts_.begin(model_.experts); expert < experts_.end(model_.experts); ++expert)
      AddMlp(absl::StrCat(prefix, "mlp.experts.", expert, "."), kExpertWidth, expert_tensor_);
  }

  void AddMlp(const std::string& prefix, int64_t width, Share share) {
    Add(prefix + "gate_proj.weight", {width, kHidden}, share);
    Add(prefix + "up_proj.weight", {width, kHidden}, share);
    Add(prefix + "down_proj.weight", {kHidden, width}, share, 1);
  }

  void Add(const std::string& name, const Dims& shape, Share share = {0, 1}, size_t axis = 0) {
    if (rows_) std::tie(share, axis) = std::pair(*rows_, 0);
    Box box = Box::Whole(shape);
    box.offset[axis] = share.begin(shape[axis]);
    box.extent[axis] = share.end(shape[axis]) - box.offset[axis];
    pb::Shard& shard = *layout_.add_shards();
    shard.set_name(name);
    shard.set_dtype("bfloat16");
    shard.set_width(2);
    shard.mutable_shape()->Assign(shape.begin(), shape.end());
    ToProto(box, shard);
    shard.set_view(layout_.shards_size() - 1);
  }

  const Model& model_;
  Share stage_;
  Share tensor_;
  Share experts_;
  Share expert_tensor_;
  std::optional<Share> rows_;
  pb::Layout layout_;
};

}  // namespace

pb::Layout LayoutOf(const Model& model, const Sharding& sharding, int rank) {
  return RankBuilder(model, sharding, rank).Build();
}

}  // namespace weightsync::bench
