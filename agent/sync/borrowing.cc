#include "agent/sync/borrowing.h"

namespace weightsync {

std::optional<std::pair<Pass*, Region>> Borrowing::Reach(const StoredBlock& block, const Box& box) {
  const std::optional<Port> port = find_port_(block.member);
  if (!port) return std::nullopt;
  absl::StatusOr<Region> region = port->RegionOf(block.shard, box, &block.dtype);
  if (!region.ok()) return std::nullopt;
  return std::pair(&passes_.try_emplace(block.member, port->pump, wait_).first->second, *std::move(region));
}

void Borrowing::Read(const StoredBlock& block, const Box& box, std::function<void(const ConstView&)> use) {
  const auto reached = Reach(block, box);
  if (!reached) return;
  const auto work = [use = std::move(use), width = block.dtype.width,
                     extent = box.extent](const std::byte* slot) {
    use(ConstView::Dense(slot, width, extent));
    return absl::OkStatus();
  };
  reached->first->Add({.op = pb::Batch::FILL, .region = reached->second, .work = work, .brief = true})
      .IgnoreError();
}

bool Borrowing::Stow(const StoredBlock& block, const Piece& piece,
                     std::function<void(uint64_t, const pb::Stowed&)> use) {
  const auto reached = capacity_ > 0 && refusal_.ok() ? Reach(block, piece.box) : std::nullopt;
  if (!reached || reached->first->gpu() == nullptr) return false;
  const auto& [pass, region] = *reached;
  if (cargo_ == nullptr) {
    absl::StatusOr<Cargo> cargo = pass->gpu()->TakeCargo(Gpu::Use::kStow);
    refusal_ = cargo.status();
    if (!cargo.ok()) return false;
    cargo_ = *std::move(cargo);
    capacity_ = std::min(capacity_, pass->gpu()->unit_bytes());
  }
  if (stowed_ + region.bytes() > capacity_) return false;
  // The node's ranks share one cargo, as their shards alternate in what an engine asks for.
  cargo_->ShareWith(pass->gpu()->device());
  pb::Stowed stowed;
  stowed.set_offset(stowed_);
  stowed.set_bytes(region.bytes());
  Step step = Step::Copy(
      pb::Batch::FILL, region,
      ConstView::Dense(cargo_->data() + stowed_, block.dtype.width, piece.box.extent, &cargo_->device()),
      cargo_);
  stowed_ += step.bytes();
  step.keys = {piece.box.offset, piece.salt};
  step.use = [use = std::move(use), stowed](const Contents& contents) {
    use(contents.fingerprint, stowed);
    return absl::OkStatus();
  };
  pass->Add(std::move(step)).IgnoreError();
  return true;
}

void Borrowing::Start() {
  for (auto& [member, pass] : passes_) pass.Flush().IgnoreError();
}

absl::Status Borrowing::Finish() {
  absl::Status gpus;
  for (auto& [member, pass] : passes_) {
    if (!pass.Finish().ok() && pass.gpu() != nullptr) gpus.Update(pass.gpu()->device().status());
  }
  return gpus;
}

}  // namespace weightsync
