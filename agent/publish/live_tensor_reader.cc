#include "agent/publish/live_tensor_reader.h"

namespace weightsync::publish {

std::optional<std::pair<Pass*, window::Region>> LiveTensorReader::Reach(const StoredBlock& block,
                                                                        const Box& box) {
  auto found = ranks_.find(block.member);
  if (found == ranks_.end()) {
    std::optional<RankMemory> memory = find_rank_(block.member);
    if (!memory) return std::nullopt;
    // A pass ends if the shards are numbered anew after it began, so the layout must be from after that too.
    passes_.try_emplace(block.member, memory->pump, wait_);
    memory = find_rank_(block.member);
    if (!memory) return std::nullopt;
    found = ranks_.emplace(block.member, *std::move(memory)).first;
  }
  const RankMemory& memory = found->second;
  absl::StatusOr<window::Region> region = memory.RegionOf(block.shard, box, &block.dtype);
  if (!region.ok()) return std::nullopt;
  return std::pair(&passes_.at(block.member), *std::move(region));
}

void LiveTensorReader::Read(const StoredBlock& block, const Box& box, uint64_t salt,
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

void LiveTensorReader::ReadInto(const StoredBlock& block, const Piece& piece, const store::Loan& into,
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

std::optional<pb::DevicePiece> LiveTensorReader::Reserve(Gpu& gpu, int64_t bytes) {
  if (capacity_ == 0 || !refusal_.ok()) return std::nullopt;
  if (buffer_ == nullptr) {
    absl::StatusOr<DeviceBuffer> buffer = gpu.TakeBuffer(Gpu::Use::kStage);
    refusal_ = buffer.status();
    if (!buffer.ok()) return std::nullopt;
    buffer_ = *std::move(buffer);
    capacity_ = std::min(capacity_, gpu.unit_bytes());
  }
  if (used_ + bytes > capacity_) return std::nullopt;
  // The node's ranks share one buffer, as their shards alternate in what an engine asks for.
  buffer_->ShareWith(gpu.device());
  pb::DevicePiece on_device;
  on_device.set_offset(std::exchange(used_, used_ + memory::RoundUp(bytes, memory::kAlignment)));
  on_device.set_bytes(bytes);
  return on_device;
}

bool LiveTensorReader::Stage(const StoredBlock& block, const Piece& piece, StagedUse use) {
  const auto reached = capacity_ > 0 ? Reach(block, piece.box) : std::nullopt;
  if (!reached || reached->first->gpu() == nullptr) return false;
  const auto& [pass, region] = *reached;
  const std::optional<pb::DevicePiece> on_device = Reserve(*pass->gpu(), region.bytes());
  if (!on_device) return false;
  const auto to = ConstView::Dense(buffer_->data() + on_device->offset(), block.dtype.width, piece.box.extent,
                                   &buffer_->device());
  Step step = Step::With(list::Op::kRead, region, to, buffer_);
  step.keys = {piece.box.offset, piece.salt};
  step.use = [use = std::move(use), place = *on_device](const Contents& contents) {
    use(contents.fingerprint, place);
    return absl::OkStatus();
  };
  pass->Add(std::move(step)).IgnoreError();
  return true;
}

bool LiveTensorReader::Stage(Gpu& gpu, const store::Loan& loan, const Piece& piece, StagedUse use) {
  const auto on_device = gpu.kernels().status().ok() ? Reserve(gpu, loan.view.bytes()) : std::nullopt;
  if (!on_device) return false;
  gpu.Pin(loan.arena);
  uploader_ = &gpu;
  const auto to = View::Dense(buffer_->data() + on_device->offset(), loan.view.width, loan.view.extent,
                              &buffer_->device());
  moves_.push_back({to, loan.view});
  moved_.push_back({to.AsConst(), piece.box.offset, piece.salt});
  uses_.emplace_back([use = std::move(use), place = *on_device, kept = loan.arena](uint64_t fingerprint) {
    use(fingerprint, place);
  });
  return true;
}

absl::Status LiveTensorReader::Upload() {
  if (uploader_ == nullptr) return absl::OkStatus();
  const kernels::Kernels& kernels = uploader_->kernels();
  kernels.CopyAll(moves_);
  const std::vector<uint64_t> fingerprints = kernels.FingerprintAll(moved_);
  RETURN_IF_ERROR(kernels.status());
  for (size_t i = 0; i < uses_.size(); ++i) uses_[i](fingerprints[i]);
  return absl::OkStatus();
}

void LiveTensorReader::Start() {
  for (auto& [member, pass] : passes_) pass.Flush().IgnoreError();
}

absl::Status LiveTensorReader::Finish() {
  absl::Status gpus = Upload();
  for (auto& [member, pass] : passes_) {
    if (!pass.Finish().ok() && pass.gpu() != nullptr) gpus.Update(pass.gpu()->device().status());
  }
  return gpus;
}

}  // namespace weightsync::publish
