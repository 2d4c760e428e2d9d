#include "agent/plan/messages.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/unknown_field_set.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <array>
#include <span>
#include <tuple>

#include "absl/container/flat_hash_set.h"
#include "agent/tensor/wire.h"

namespace weightsync {
namespace {

// What goes before a field of `size` bytes.
void AppendHeader(int field, size_t size, std::string& out) {
  using google::protobuf::internal::WireFormatLite;
  std::array<uint8_t, 16> header;
  uint8_t* end =
      WireFormatLite::WriteTagToArray(field, WireFormatLite::WIRETYPE_LENGTH_DELIMITED, header.data());
  end = google::protobuf::io::CodedOutputStream::WriteVarint64ToArray(size, end);
  out.append(reinterpret_cast<const char*>(header.data()), end - header.data());
}

template <typename Message>
void AppendField(int field, const Message& message, std::string& out) {
  const size_t size = message.ByteSizeLong();
  AppendHeader(field, size, out);
  out.resize(out.size() + size);
  message.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(out.data() + out.size() - size));
}

// The part of `block` that is wanted, which is not empty. It reuses the memory of `out`.
void SetPiece(uint64_t key, const Box& block, const Want& want, pb::Piece& out) {
  const Box& wanted = want.shard->box;
  auto& offset = *out.mutable_box()->mutable_offset();
  auto& extent = *out.mutable_box()->mutable_extent();
  offset.Clear();
  extent.Clear();
  for (size_t axis = 0; axis < block.offset.size(); ++axis) {
    const int64_t begin = std::max(block.offset[axis], wanted.offset[axis]);
    offset.Add(begin);
    extent.Add(std::min(block.offset[axis] + block.extent[axis], wanted.offset[axis] + wanted.extent[axis]) -
               begin);
  }
  out.set_block(key);
  out.set_salt(want.salt);
}

class SourceWriter {
 public:
  explicit SourceWriter(std::vector<std::string>& plans) : plans_(plans) {}

  // All the tensor's blocks of `as`, each with its pieces of `wants`.
  void Write(const CanonicalTensor& tensor, const Dtype& as, std::span<const Want> wants) {
    needs_.clear();
    for (uint32_t i = 0; i < wants.size(); ++i) {
      const Box& box = wants[i].shard->box;
      tensor.ForEachHolding(box, as, [&](const Holding& holding) {
        holding.blocks.ForEachPart(box, [&](int64_t turn) {
          needs_.push_back({holding.number, static_cast<uint32_t>(turn), i});
        });
      });
    }
    std::ranges::sort(needs_, {},
                      [](const Need& need) { return std::tie(need.holding, need.turn, need.want); });

    block_.set_salt(tensor.salt);
    block_.set_dtype(as.name);
    block_.set_width(as.width);
    block_.set_frozen(tensor.frozen);
    block_.set_parameter((tensor.traits & pb::Shard::BUFFER) == 0);
    auto next = needs_.cbegin();
    tensor.ForEachHolding(Box::Whole(tensor.shape), as, [&](const Holding& holding) {
      for (int64_t turn = 0; turn < holding.blocks.size(); ++turn) {
        const auto first = next;
        while (next != needs_.cend() && next->holding == holding.number && next->turn == turn) ++next;
        const Box box = holding.blocks.Part(turn);
        block_.set_key(BlockKey(tensor.salt, tensor.shape, as, box));
        WriteBlock(box, holding.HolderOf(turn), {first, next}, wants);
      }
    });
  }

 private:
  struct Need {
    uint32_t holding;
    uint32_t turn;
    uint32_t want;
  };

  void WriteBlock(const Box& box, const Holder& holder, std::span<const Need> needs,
                  std::span<const Want> wants) {
    ToProto(box, *block_.mutable_box());
    block_.set_shard(holder.shard);
    block_.SerializeToString(&bytes_);
    // Different wants may have the same part of a block.
    ids_.clear();
    for (const Need& need : needs) {
      SetPiece(block_.key(), box, wants[need.want], piece_);
      if (needs.size() == 1 || ids_.insert(Piece(piece_).id).second)
        AppendField(pb::SourceBlock::kPiecesFieldNumber, piece_, bytes_);
    }
    std::string& plan = plans_[holder.rank];
    AppendHeader(pb::SourcePlan::kBlocksFieldNumber, bytes_.size(), plan);
    plan += bytes_;
  }

  std::vector<std::string>& plans_;
  std::vector<Need> needs_;
  absl::flat_hash_set<uint64_t> ids_;
  pb::SourceBlock block_;
  pb::Piece piece_;
  std::string bytes_;
};

std::string& AddUnknownField(int field, google::protobuf::Message& message) {
  return *message.GetReflection()->MutableUnknownFields(&message)->AddLengthDelimited(field);
}

}  // namespace

std::vector<std::string> PlanSources(const TrainerPlan& trainer,
                                     const std::vector<const ReplicaPlan*>& replicas) {
  std::vector<std::string> plans(trainer.ranks);
  SourceWriter writer(plans);
  if (replicas.empty()) {
    for (const CanonicalTensor& tensor : trainer.tensors) writer.Write(tensor, tensor.dtype, {});
    return plans;
  }

  std::vector<Want> wants;
  for (const ReplicaPlan* replica : replicas)
    wants.insert(wants.end(), replica->wants.begin(), replica->wants.end());
  if (replicas.size() > 1) std::ranges::stable_sort(wants, {}, &Want::cast);
  for (size_t rank = 0; rank < plans.size(); ++rank) {
    int64_t bytes = 0;
    for (const ReplicaPlan* replica : replicas) bytes += replica->load.bytes(rank);
    plans[rank].reserve(bytes);
  }
  for (auto first = wants.begin(); first != wants.end();) {
    const auto last =
        std::find_if(first, wants.end(), [&](const Want& want) { return want.cast() != first->cast(); });
    writer.Write(trainer.tensors[first->tensor], first->shard->dtype, {first, last});
    first = last;
  }
  return plans;
}

std::string PlanSink(const ReplicaPlan& replica, size_t rank, const std::vector<std::string>& nodes) {
  std::string bytes;
  pb::SinkPlan rest;
  absl::flat_hash_map<absl::string_view, uint32_t> sources;
  pb::SinkPiece out;
  const std::string* last_node = nullptr;
  replica.ForEachRoute(rank, [&](const ReplicaPlan::Route& route) {
    if (const std::string& node = nodes[route.holder.rank]; std::exchange(last_node, &node) != &node) {
      const auto [source, added] = sources.try_emplace(node, sources.size());
      if (added) rest.add_sources(node);
      out.set_source(source->second);
    }
    const Want& want = route.target.want;
    SetPiece(BlockKey(route.tensor.salt, route.tensor.shape, want.shard->dtype, route.block), route.block,
             want, *out.mutable_piece());
    out.set_shard(route.target.shard);
    out.set_frozen(route.tensor.frozen);
    AppendField(route.target.twin ? pb::SinkPlan::kTwinsFieldNumber : pb::SinkPlan::kPiecesFieldNumber, out,
                bytes);
  });
  for (const Shard& shard : replica.loader.tensors.shards)
    *rest.mutable_loaded()->add_shards() = shard.ToMessage();
  rest.set_loading(replica.loader.loading);
  rest.AppendToString(&bytes);
  bytes.shrink_to_fit();
  return bytes;
}

void AddSourcePlan(uint64_t member, std::string plan, pb::OpenVersion& open) {
  if (plan.size() <= kMostParsedPlanBytes) {
    (*open.mutable_plans())[member].ParseFromString(plan);
    return;
  }
  // A map's entry is a message, with the key as its first field and the value as its second.
  google::protobuf::UnknownFieldSet key;
  key.AddFixed64(1, member);
  std::string head;
  key.SerializeToString(&head);
  AppendHeader(2, plan.size(), head);
  AddUnknownField(pb::OpenVersion::kPlansFieldNumber, open) = std::move(plan.insert(0, head));
}

void SetSinkPlan(std::string plan, pb::Round& round) {
  if (plan.size() <= kMostParsedPlanBytes) {
    round.mutable_plan()->ParseFromString(plan);
  } else {
    AddUnknownField(pb::Round::kPlanFieldNumber, round) = std::move(plan);
  }
}

}  // namespace weightsync
