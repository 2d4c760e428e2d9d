#include "agent/publish/quantized_shards.h"

namespace weightsync::publish {

void QuantizedShards::Follow() {
  if (std::exchange(own_layout_, own_.layout) != own_.layout) adopted_ = nullptr;
  const std::shared_ptr<const Layout> layout = adopted_ != nullptr ? all_.layout : own_.layout;
  all_ = own_;
  all_.layout = layout;
}

bool QuantizedShards::Outdated(const std::shared_ptr<const RankPlan>& plan) {
  if (adopted_ == plan) return false;
  // Any joiner makes a new plan, which seldom quantises anything else.
  if (adopted_ != nullptr && plan != nullptr &&
      adopted_->quantizing.SerializeAsString() == plan->quantizing.SerializeAsString()) {
    adopted_ = plan;
    return false;
  }
  adopted_ = nullptr;
  all_.layout = own_.layout;
  return true;
}

absl::Status QuantizedShards::Adopt(const std::shared_ptr<const RankPlan>& plan) {
  ASSIGN_OR_RETURN(const Layout quantized, plan::ParseLayout(plan->quantized));
  all_.layout = std::make_shared<Layout>(plan::Concatenate(*own_.layout, quantized));
  adopted_ = plan;
  return absl::OkStatus();
}

}  // namespace weightsync::publish
