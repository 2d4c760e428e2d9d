#include "agent/plan/quantized.h"

#include <deque>

#include "agent/plan/piece.h"
#include "common/status.h"

namespace weightsync::plan {
namespace {

absl::StatusOr<CanonicalTensor> PlanOutput(const QuantizedWeight& weight, const pb::Format::Output& output) {
  const CanonicalTensor& floats = *weight.floats;
  const Format& format = *weight.format;
  const std::string name = weight.name + output.suffix();
  CanonicalTensor tensor{name, HashText(name, Fold(floats.salt, format.key())),
                         format.ShapeOf(output, floats.shape),
                         Dtype{output.dtype(), static_cast<int>(output.width())}};
  tensor.traits =
      (floats.traits & (pb::Shard::FROZEN | pb::Shard::OPTIONAL)) | (output.scalar() ? pb::Shard::SCALAR : 0);
  tensor.frozen = floats.frozen;
  tensor.optional = floats.optional || HoldsShape(output);
  std::deque<Box> owned;
  std::vector<const Box*> boxes;
  weight.ForEachPart([&](const Box& part, std::span<const Holder> holders) {
    for (Box& box : format.Owned(output, floats.shape, part)) {
      boxes.push_back(&owned.emplace_back(std::move(box)));
      tensor.starts.push_back(tensor.holders.size());
      tensor.holders.insert(tensor.holders.end(), holders.begin(), holders.end());
    }
  });
  tensor.starts.push_back(tensor.holders.size());
  Survey survey = Surveyor().Run(tensor.shape, boxes);
  if (survey.tangled || survey.gap)
    return LayoutError("needs ", name, ", and the trainer's shards of ", floats.name, kTangled);
  tensor.cover = std::move(survey.cover);
  return tensor;
}

}  // namespace

absl::StatusOr<QuantizedWeight> QuantizedWeight::Plan(std::shared_ptr<const Format> format,
                                                      const std::string& name,
                                                      const CanonicalTensor& floats) {
  if (const std::string misfit = format->Misfit(floats.shape); !misfit.empty()) {
    return LayoutError("wants ", name, " in ", format->message().name(), ", which cannot hold its shape ",
                       ToString(floats.shape), ": ", misfit, ". Leave that module unquantised.");
  }
  QuantizedWeight weight{std::move(format), name, &floats};
  for (const pb::Format::Output& output : weight.format->message().outputs()) {
    ASSIGN_OR_RETURN(CanonicalTensor tensor, PlanOutput(weight, output));
    weight.outputs.push_back(std::move(tensor));
  }
  return weight;
}

void QuantizedWeight::ForEachPart(absl::FunctionRef<void(const Box&, std::span<const Holder>)> visit) const {
  floats->cover.ForEachPart(floats->shape, Box::Whole(floats->shape), [&](const Cover::Part& part) {
    const std::span<const Holder> holders = floats->HoldersOf(part.of);
    visit(part.box, floats->shared ? holders : holders.first(1));
  });
}

// It goes through the boxes and holders in the order of PlanOutput.
void QuantizingWriter::Add(const QuantizedWeight& weight) {
  if (shards_.contains(weight.outputs.front().salt)) return;
  const Format& format = *weight.format;
  std::vector<pb::Quantizing::Part*> parts;
  weight.ForEachPart([&](const Box& part, std::span<const Holder> holders) {
    parts.clear();
    for (const Holder& holder : holders) parts.push_back(&AddPart(weight, part, holder));
    for (uint32_t i = 0; i < weight.outputs.size(); ++i) {
      const CanonicalTensor& tensor = weight.outputs[i];
      for (const Box& box :
           format.Owned(format.message().outputs(static_cast<int>(i)), weight.floats->shape, part)) {
        for (size_t place = 0; place < holders.size(); ++place) {
          pb::Quantizing::Output& output = *parts[place]->add_outputs();
          output.set_output(i);
          ToProto(box, output);
          const uint32_t rank = holders[place].rank;
          pb::Layout& made = *plans_[rank].mutable_quantized();
          const auto number = static_cast<uint32_t>(made.shards_size());
          *made.add_shards() = Shard{tensor.name, tensor.dtype, tensor.shape, box, number}.ToMessage();
          made.mutable_shards()->rbegin()->set_family(tensor.salt);
          shards_[tensor.salt].push_back(layouts_[rank]->shards.size() + number);
        }
      }
    }
  });
}

pb::Quantizing::Part& QuantizingWriter::AddPart(const QuantizedWeight& weight, const Box& box,
                                                const Holder& holder) {
  pb::Quantizing& quantizing = *plans_[holder.rank].mutable_quantizing();
  const auto [format, added] =
      formats_[holder.rank].try_emplace(weight.format->key(), quantizing.formats_size());
  if (added) {
    pb::Format& message = *quantizing.add_formats() = weight.format->message();
    message.clear_targets();
    message.clear_ignored();
  }
  pb::Quantizing::Part& part = *quantizing.add_parts();
  part.set_format(format->second);
  part.set_name(weight.name);
  part.set_shard(holder.shard);
  ToProto(box, part);
  return part;
}

uint32_t QuantizingWriter::ShardOf(const CanonicalTensor& tensor, const Holder& holder) const {
  const auto found = shards_.find(tensor.salt);
  return found == shards_.end() ? holder.shard : found->second[&holder - tensor.holders.data()];
}

}  // namespace weightsync::plan
