#include "agent/sync/borrowing.h"

namespace weightsync {

std::optional<std::pair<Pass*, Region>> Borrowing::Reach(const StoredBlock& block, const Box& box) {
  auto found = ports_.find(block.member);
  if (found == ports_.end()) {
    std::optional<Port> port = find_port_(block.member);
    if (!port) return std::nullopt;
    found = ports_.emplace(block.member, *std::move(port)).first;
  }
  const Port& port = found->second;
  absl::StatusOr<Region> region = port.RegionOf(block.shard, box, &block.dtype);
  if (!region.ok()) return std::nullopt;
  return std::pair(&passes_.try_emplace(block.member, port.pump, wait_).first->second, *std::move(region));
}

void Borrowing::Read(const StoredBlock& block, const Box& box, uint64_t salt,
                     std::function<void(const Contents&)> use) {
  auto reached = Reach(block, box);
  if (!reached) return;
  Step step = Step::Read(std::move(reached->second), Step::Keys{box.offset, salt},
                         [use = std::move(use)](const Contents& contents) {
                           use(contents);
                           return absl::OkStatus();
                         });
  step.brief = true;
  reached->first->Add(std::move(step)).IgnoreError();
}

void Borrowing::ReadInto(const StoredBlock& block, const Piece& piece, const Loan& into,
                         std::optional<uint64_t>& fingerprint) {
  auto reached = Reach(block, piece.box);
  if (!reached) return;
  Step step = Step::With(list::Op::kRead, std::move(reached->second), into.view, into.arena);
  step.keys = {piece.box.offset, piece.salt};
  step.use = [&fingerprint](const Contents& contents) {
    fingerprint = contents.fingerprint;
    return absl::OkStatus();
  };
  reached->first->Add(std::move(step)).IgnoreError();
}

std::optional<pb::Stowed> Borrowing::Reserve(Gpu& gpu, int64_t bytes) {
  if (capacity_ == 0 || !refusal_.ok()) return std::nullopt;
  if (cargo_ == nullptr) {
    absl::StatusOr<Cargo> cargo = gpu.TakeCargo(Gpu::Use::kStow);
    refusal_ = cargo.status();
    if (!cargo.ok()) return std::nullopt;
    cargo_ = *std::move(cargo);
    capacity_ = std::min(capacity_, gpu.unit_bytes());
  }
  if (stowed_ + bytes > capacity_) return std::nullopt;
  // The node's ranks share one cargo, as their shards alternate in what an engine asks for.
  cargo_->ShareWith(gpu.device());
  pb::Stowed stowed;
  stowed.set_offset(std::exchange(stowed_, stowed_ + RoundUp(bytes, kAlignment)));
  stowed.set_bytes(bytes);
  return stowed;
}

bool Borrowing::Stow(const StoredBlock& block, const Piece& piece, StowedUse use) {
  const auto reached = capacity_ > 0 ? Reach(block, piece.box) : std::nullopt;
  if (!reached || reached->first->gpu() == nullptr) return false;
  const auto& [pass, region] = *reached;
  const std::optional<pb::Stowed> stowed = Reserve(*pass->gpu(), region.bytes());
  if (!stowed) return false;
  Step step = Step::With(list::Op::kRead, region,
                         ConstView::Dense(cargo_->data() + stowed->offset(), block.dtype.width,
                                          piece.box.extent, &cargo_->device()),
                         cargo_);
  step.keys = {piece.box.offset, piece.salt};
  step.use = [use = std::move(use), place = *stowed](const Contents& contents) {
    use(contents.fingerprint, place);
    return absl::OkStatus();
  };
  pass->Add(std::move(step)).IgnoreError();
  return true;
}

bool Borrowing::Stow(Gpu& gpu, const Loan& loan, const Piece& piece, StowedUse use) {
  const auto stowed = gpu.kernels().status().ok() ? Reserve(gpu, loan.view.bytes()) : std::nullopt;
  if (!stowed) return false;
  gpu.Pin(loan.arena);
  uploader_ = &gpu;
  const auto to =
      View::Dense(cargo_->data() + stowed->offset(), loan.view.width, loan.view.extent, &cargo_->device());
  moves_.push_back({to, loan.view});
  moved_.push_back({to.AsConst(), piece.box.offset, piece.salt});
  uses_.emplace_back([use = std::move(use), place = *stowed, kept = loan.arena](uint64_t fingerprint) {
    use(fingerprint, place);
  });
  return true;
}

absl::Status Borrowing::Upload() {
  if (uploader_ == nullptr) return absl::OkStatus();
  const Kernels& kernels = uploader_->kernels();
  kernels.CopyAll(moves_);
  const std::vector<uint64_t> fingerprints = kernels.FingerprintAll(moved_);
  RETURN_IF_ERROR(kernels.status());
  for (size_t i = 0; i < uses_.size(); ++i) uses_[i](fingerprints[i]);
  return absl::OkStatus();
}

void Borrowing::Start() {
  for (auto& [member, pass] : passes_) pass.Flush().IgnoreError();
}

absl::Status Borrowing::Finish() {
  absl::Status gpus = Upload();
  for (auto& [member, pass] : passes_) {
    if (!pass.Finish().ok() && pass.gpu() != nullptr) gpus.Update(pass.gpu()->device().status());
  }
  return gpus;
}

}  // namespace weightsync
