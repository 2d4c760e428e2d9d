// The rank library's parser and CPU executor. An input is the start of a window: changes, and then a list.

#include "tests/fuzz/list_rig.h"
#include "tests/fuzz/target.h"

namespace weightsync::fuzz {
namespace {

bool RunListOn(ListRig& rig, std::string_view input, bool writable) {
  rig.Load(input.substr(0, ListRig::kListAt), input.substr(ListRig::kListAt));
  const std::string shards = rig.ShardBytes();
  const std::string memories = rig.MemoryBytes();
  const bool accepted = rig.Run().empty();
  REQUIRE(accepted || rig.MemoryBytes() == memories);
  REQUIRE((accepted && writable) || rig.ShardBytes() == shards);
  REQUIRE(rig.PaddingIsIntact());
  return accepted;
}

bool RunList(std::string_view input) {
  static ListRig engine(/*writable=*/true);
  static ListRig trainer(/*writable=*/false);
  if (std::ssize(input) < ListRig::kListAt) return false;
  const bool accepted = RunListOn(engine, input, /*writable=*/true);
  REQUIRE(!RunListOn(trainer, input, /*writable=*/false) || accepted);
  return accepted;
}

std::vector<std::string> ListSeeds() {
  using list::Op;
  const ListRig rig(/*writable=*/true);
  const std::string changes = ChangesAt({0, 5, 59});
  std::vector<std::string> seeds;
  for (const ListRig::Shard shard :
       {ListRig::kMatrix, ListRig::kTransposed, ListRig::kOctets, ListRig::kLongRows, ListRig::kPadded,
        ListRig::kScalar, ListRig::kEightAxes, ListRig::kPortable, ListRig::kArranged, ListRig::kCodes}) {
    for (const Op op :
         {Op::kFingerprint, Op::kRead, Op::kDiff, Op::kMarked, Op::kWrite, Op::kAdd, Op::kSet}) {
      if (op == Op::kMarked && (shard == ListRig::kOctets || shard == ListRig::kArranged)) continue;
      if (list::Writes(op) && shard == ListRig::kCodes) continue;
      ListedStep listed = rig.Whole(op, shard);
      if (list::Lists(op) || list::Patches(op)) listed.step.count = shard == ListRig::kScalar ? 1 : 3;
      seeds.push_back(changes + listed.Bytes());
    }
  }

  ListedStep cast = rig.Whole(Op::kRead, ListRig::kTransposed);
  cast.step.type = list::Type::kBfloat16;
  cast.step.width = cast.step.screen_width = 2;
  cast.step.special_mask = cast.step.special = 0x7f80;
  ListedStep patch = rig.Whole(Op::kAdd, ListRig::kMatrix);
  patch.step.count = 3;
  seeds.push_back(changes + cast.Bytes() + cast.Bytes());
  seeds.push_back(changes + patch.Bytes() + patch.Bytes());
  return seeds;
}

}  // namespace

const Target kList = {RunList, ListSeeds, nullptr};

}  // namespace weightsync::fuzz
